"""The SageMaker client: what a deployment consists of, and the calls that create it."""
