# The SageMaker image. The host's Neuron driver must suit this SDK's runtime: see docs/sagemaker.md.
ARG NEURON_SDK=2.31.1
FROM public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk${NEURON_SDK}-ubuntu24.04

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true

COPY . /tmp/neuron-mixtral
RUN pip install --no-cache-dir /tmp/neuron-mixtral && rm -r /tmp/neuron-mixtral
COPY docker/entrypoint /usr/local/bin/neuron-mixtral-entrypoint

# The model folder is read-only, so anything that is downloaded or compiled goes to /tmp.
ENV NEURON_MIXTRAL_HOST=0.0.0.0 \
    NEURON_MIXTRAL_CACHE=/tmp/cache/neuron-mixtral \
    HF_HOME=/tmp/cache/huggingface \
    PYTHONUNBUFFERED=1
EXPOSE 8080
ENTRYPOINT ["neuron-mixtral-entrypoint"]
CMD ["serve"]
