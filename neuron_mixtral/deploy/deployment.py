"""What a deployment consists of: its files and its AWS requests. Nothing here calls AWS."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_mixtral.core import files
from neuron_mixtral.core.hardware import INSTANCES, Instance, find_instance
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.deploy.checkpoint_files import checkpoint_files
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.loading.artifact import MANIFEST, Artifact
from neuron_mixtral.loading.source import artifact_checkpoint
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning import memory
from neuron_mixtral.serving.environment import MODEL_FOLDER, OWN_PREFIX

VARIANT = "AllTraffic"
NEURON_AMI = "al2-ami-sagemaker-inference-neuron-2"  # without it, a host may have an old driver
CHECKPOINT_FOLDER = "checkpoint"
WEIGHTS_VARIABLE = f"{OWN_PREFIX}WEIGHTS"
LONGEST_TIMEOUT = 3600
MAX_VOLUME_GB = 512
_HOSTED = [name for name in INSTANCES if name not in ("trn2.3xlarge", "trn2u.48xlarge")]
_BUSY_SHARE = 0.8  # of the requests that can run: scale out before requests have to queue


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

    @property
    def min_instances(self) -> int:
        return self.instances or 1

    @property
    def autoscales(self) -> bool:
        return self.max_instances not in (None, self.min_instances)


@dataclass(frozen=True)
class Deployment:
    wishes: Wishes
    prefix: str
    files: dict[str, Path]  # by their names under the prefix
    requests: dict[str, dict[str, Any]]  # by boto3's names for them, in order


def check_name(name: str) -> None:
    # The model and its config add nine characters, and SageMaker allows 63.
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,52}[A-Za-z0-9])?", name):
        raise SettingsError(f"name must be 1 to 54 letters, digits and inner hyphens, not {name!r}")


def scaling_target(name: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def policy_name(name: str) -> str:
    return f"{name}-concurrency"


def describe(artifact: Artifact, wishes: Wishes, download: bool) -> Deployment:
    """Without `download`, weights that are on the hub are left out of `files`."""
    _check(wishes)
    instance = _instance(artifact, wishes.instance)
    contents = {name: artifact.folder / name for name in (*artifact.checksums, MANIFEST)}
    identity: list[Any] = [files.sha256(artifact.folder / MANIFEST)]
    environment, unlisted = dict(wishes.environment), 0
    if wishes.weights is not None or not artifact.has_weights:
        checkpoint = artifact_checkpoint(artifact, wishes.weights, None)
        location = checkpoint.location
        weights = checkpoint_files(checkpoint) if download or not location.on_hub else {}
        contents |= {f"{CHECKPOINT_FOLDER}/{name}": path for name, path in weights.items()}
        stamps = [(n, p.stat().st_size, p.stat().st_mtime_ns) for n, p in sorted(weights.items())]
        identity += [location.name, location.revision if location.on_hub else stamps]
        environment[WEIGHTS_VARIABLE] = f"{MODEL_FOLDER}/{CHECKPOINT_FOLDER}"
        unlisted = 0 if weights else Layout(artifact.config, Settings()).weight_bytes

    # New contents get a new prefix, since running instances may still download the old one.
    prefix = f"neuron-mixtral/{files.json_checksum(identity)}/"
    size = unlisted + sum(path.stat().st_size for path in contents.values())
    source = {"S3Uri": f"s3://{wishes.bucket}/{prefix}", "S3DataType": "S3Prefix"}
    container = {
        "Image": wishes.image,
        "ModelDataSource": {"S3DataSource": {**source, "CompressionType": "None"}},
        "Environment": environment,
    }
    variant = _variant(instance, wishes.min_instances, size)
    version = f"{wishes.name}-{files.json_checksum([container, variant, wishes.role])[:8]}"
    endpoint: dict[str, Any] = {"EndpointName": wishes.name, "EndpointConfigName": version}
    if wishes.update:  # a fleet that has grown must not shrink under its load
        endpoint["RetainAllVariantProperties"] = wishes.instances is None or wishes.autoscales
    requests: dict[str, dict[str, Any]] = {
        "create_model": {
            "ModelName": version,
            "ExecutionRoleArn": wishes.role,
            "PrimaryContainer": container,
        },
        "create_endpoint_config": {
            "EndpointConfigName": version,
            "ProductionVariants": [{"ModelName": version, **variant}],
        },
        "update_endpoint" if wishes.update else "create_endpoint": endpoint,
        **_scaling(wishes, artifact.settings.max_running),
    }
    return Deployment(wishes, prefix, contents, requests)


def _check(wishes: Wishes) -> None:
    check_name(wishes.name)
    for flag, value, pattern, example in (
        ("role", wishes.role, r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", "arn:aws:iam::ID:role/NAME"),
        ("bucket", wishes.bucket, r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "my-bucket, with no s3://"),
        ("image", wishes.image, r"\d{12}\.dkr\.ecr\S+/\S+", "ID.dkr.ecr.REGION.amazonaws.com/NAME"),
    ):
        if not re.fullmatch(pattern, value):
            raise SettingsError(f"--{flag} must look like {example}, not {value!r}")
    if wishes.max_instances is not None and wishes.max_instances < wishes.min_instances:
        raise SettingsError(f"--max-instances is below --instances ({wishes.instances})")
    for name, value in wishes.environment.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or len(value) > 1024:
            raise SettingsError(f"--env {name!r}: SageMaker takes plain names and 1,024 characters")
        if name == f"{OWN_PREFIX}API_KEY":
            raise SettingsError("SageMaker strips the Authorization header; use IAM, not a key")


def _instance(artifact: Artifact, name: str | None) -> Instance:
    if any(graph.neff is None for graph in artifact.graphs.values()):
        raise SettingsError(f"{artifact.folder} has no NEFFs; compile it without --hlo-only")
    name = name or artifact.instance
    instance = find_instance(name, artifact.target) if name else None
    if instance is None or instance.name not in _HOSTED:
        raise SettingsError(f"pass --instance with a type that SageMaker has: {', '.join(_HOSTED)}")
    memory.fit_to(instance, artifact.config, artifact.settings, artifact.settings.tp_degree)
    return instance


def _variant(instance: Instance, count: int, size: int) -> dict[str, Any]:
    variant = {
        "VariantName": VARIANT,
        "InstanceType": f"ml.{instance.name}",
        "InitialInstanceCount": count,
        "InferenceAmiVersion": NEURON_AMI,
        "ModelDataDownloadTimeoutInSeconds": LONGEST_TIMEOUT,
        "ContainerStartupHealthCheckTimeoutInSeconds": LONGEST_TIMEOUT,
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if instance.chip.target == "inf2":  # Trainium instances have local disks, and refuse a size
        if size / 2**30 > MAX_VOLUME_GB * 0.95:
            raise SettingsError(f"{size / 1e9:.0f} GB do not fit a volume of {MAX_VOLUME_GB} GiB")
        variant["VolumeSizeInGB"] = min(MAX_VOLUME_GB, 64 * math.ceil(size / 2**36 * 1.2 + 0.5))
    return variant


def _scaling(wishes: Wishes, max_running: int) -> dict[str, dict[str, Any]]:
    if not wishes.autoscales:
        return {}
    target = scaling_target(wishes.name)
    metric = {"PredefinedMetricType": "SageMakerVariantConcurrentRequestsPerModelHighResolution"}
    return {
        "register_scalable_target": {
            **target,
            "MinCapacity": wishes.min_instances,
            "MaxCapacity": wishes.max_instances,
        },
        "put_scaling_policy": {
            **target,
            "PolicyName": policy_name(wishes.name),
            "PolicyType": "TargetTrackingScaling",
            "TargetTrackingScalingPolicyConfiguration": {
                "TargetValue": max_running * _BUSY_SHARE,
                "PredefinedMetricSpecification": metric,
                # An instance takes many minutes to load, so one is not given up lightly.
                "ScaleOutCooldown": 300,
                "ScaleInCooldown": 1800,
            },
        },
    }
