"""The HTTP server that SageMaker runs, and the command that puts it there."""
