"""What was asked of `deploy`, and the checks that need nothing else."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from neuron_mixtral.core.files import PathLike
from neuron_mixtral.deploy import names
from neuron_mixtral.deploy.asynchronous import Asynchronous
from neuron_mixtral.deploy.controls import Controls
from neuron_mixtral.deploy.rollout import Rollout
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.serving.environment import OWN_PREFIX

WEIGHTS_VARIABLE = f"{OWN_PREFIX}WEIGHTS"
ADAPTERS_VARIABLE = f"{OWN_PREFIX}ADAPTERS"
REPLICAS_VARIABLE = f"{OWN_PREFIX}REPLICAS"
# Variables that only a flag may set, since it is checked and counted.
FLAGS = {ADAPTERS_VARIABLE: "--adapter", REPLICAS_VARIABLE: "--replicas"}


@dataclass(frozen=True)
class Wishes:
    name: str
    image: str
    role: str
    bucket: str
    instance: str | None
    instances: int | None  # None: one, or in an update as many as there are
    max_instances: int | None
    environment: Mapping[str, str]
    weights: str | None
    update: bool
    replicas: str | None
    adapters: Mapping[str, PathLike]
    controls: Controls
    rollout: Rollout
    asynchronous: Asynchronous

    def __post_init__(self) -> None:
        names.check_name(self.name)
        role, image = r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", r"\d{12}\.dkr\.ecr\S+/\S+"
        names.require_form("role", self.role, role, "arn:aws:iam::ID:role/NAME")
        names.require_form("bucket", self.bucket, names.BUCKET, "my-bucket, with no s3://")
        names.require_form("image", self.image, image, "ID.dkr.ecr.REGION.amazonaws.com/NAME")
        if self.replicas is not None:
            names.require_form("replicas", self.replicas, "auto|[1-9][0-9]{0,3}", "2, or auto")
        if self.weights_uri:
            names.check_uri("weights", self.weights_uri)
        self._check_fleet()
        for name in self.environment:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,1023}", name):
                raise SettingsError(f"--env {name!r}: SageMaker takes only plain names")
            if name in (f"{OWN_PREFIX}API_KEY", f"{OWN_PREFIX}METRICS_KEY"):
                raise SettingsError("SageMaker strips the Authorization header; use IAM, not a key")
            if name in FLAGS:
                raise SettingsError(f"--env {name}: use {FLAGS[name]}, which sets it")

    def _check_fleet(self) -> None:
        if self.max_instances is not None and self.max_instances < self.min_instances:
            raise SettingsError(f"--max-instances is below --instances ({self.instances})")
        if self.instances == 0 and not (self.asynchronous.async_output and self.autoscales):
            raise SettingsError("--instances 0 needs --async-output and --max-instances")
        if self.rollout.is_guarded and not self.update:
            raise SettingsError("--canary, --bake and --alarm guard an update; pass --update")
        if not self.keeps_count:
            self.rollout.check_fleet(self.min_instances)

    @property
    def min_instances(self) -> int:
        return 1 if self.instances is None else self.instances

    @property
    def autoscales(self) -> bool:
        return self.max_instances not in (None, self.min_instances)

    @property
    def keeps_count(self) -> bool:
        """In an update, a fleet that has grown must not shrink under its load."""
        return self.instances is None or self.autoscales

    @property
    def weights_uri(self) -> str | None:
        """Where the weights are, if on S3: a GGUF file, or a prefix with its last slash."""
        if not (self.weights or "").startswith("s3://"):
            return None
        uri = str(self.weights)
        return uri if uri.endswith(".gguf") else uri.rstrip("/") + "/"
