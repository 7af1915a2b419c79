"""The errors that a user can cause or must act on."""


class NeuronMixtralError(Exception):
    """The base of every error that this package raises on purpose."""


class RequestError(NeuronMixtralError, ValueError):
    """A prompt or a sampling setting is invalid. The model stays usable."""


class SettingsError(NeuronMixtralError, ValueError):
    """A loading or compiling option is invalid, or does not fit the hardware."""


class CheckpointError(NeuronMixtralError):
    """A checkpoint is missing, damaged or unsupported."""


class CompileError(NeuronMixtralError):
    """A graph could not be lowered, compiled or stored."""


class ArtifactError(NeuronMixtralError):
    """A compiled folder is damaged, or was made for other settings."""


class BackendError(NeuronMixtralError):
    """A backend cannot start, or failed while running."""


class DeployError(NeuronMixtralError):
    """AWS refused a request, or an endpoint did not come up."""
