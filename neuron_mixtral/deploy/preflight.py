"""What only the account can tell. SageMaker would find these faults after the upload, or never."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from neuron_mixtral.deploy import names
from neuron_mixtral.deploy.calls import find, if_allowed
from neuron_mixtral.deploy.controls import Controls
from neuron_mixtral.deploy.wishes import FLAGS, WEIGHTS_VARIABLE, Wishes
from neuron_mixtral.errors import DeployError

log = logging.getLogger(__name__)

Clients = Callable[[str], Any]  # by service


def check_account(client: Clients, region: str, wishes: Wishes) -> None:
    uris = filter(None, [wishes.weights_uri, wishes.asynchronous.async_output])
    for bucket in sorted({wishes.bucket, *(names.bucket_and_key(uri)[0] for uri in uris)}):
        with _using(f"bucket {bucket}"):
            headers = client("s3").head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
        if (found := headers.get("x-amz-bucket-region", region)) != region:
            raise DeployError(f"bucket {bucket} is in {found}, but the endpoint in {region}")
    for flag, key in wishes.controls.keys.items():
        with _using(f"--{flag} {key}"):
            about = client("kms").describe_key(KeyId=key)["KeyMetadata"]
        if (state := (about["KeyState"], about["KeySpec"])) != ("Enabled", "SYMMETRIC_DEFAULT"):
            raise DeployError(f"--{flag} must be enabled and symmetric, not {' and '.join(state)}")
    if wishes.controls.subnet:
        _check_network(client("ec2"), wishes.controls)
    if wishes.rollout.alarms:
        _check_alarms(client("cloudwatch"), wishes.rollout.alarms)


def check_update(
    api: Any, endpoint: dict[str, Any], wishes: Wishes, environment: dict[str, str]
) -> None:
    """An update replaces everything, so a flag that was forgotten must not undo a protection."""
    version = endpoint["EndpointConfigName"]
    model = find(api, "describe_model", ModelName=version) or {}
    config = find(api, "describe_endpoint_config", EndpointConfigName=version) or {}
    container, controls = model.get("PrimaryContainer", {}), wishes.controls
    if bool(config.get("AsyncInferenceConfig")) != bool(wishes.asynchronous.async_output):
        had = "with" if config.get("AsyncInferenceConfig") else "without"
        raise DeployError(
            f"endpoint {wishes.name} was deployed {had} --async-output, and its callers depend on "
            "that; update it the same way, or use another --name"
        )
    source = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri", "")
    protections = {
        "--subnet and --security-group": (model.get("VpcConfig"), controls.subnet),
        "--kms-key": (names.ENCRYPTED_UPLOADS in source, controls.kms_key),
        "--volume-kms-key": (config.get("KmsKeyId"), controls.volume_kms_key),
    }
    if lost := [flags for flags, (before, now) in protections.items() if before and not now]:
        raise DeployError(
            f"endpoint {wishes.name} was deployed with {', '.join(lost)}; repeat that, or to do "
            "without, use another --name"
        )
    if wishes.keeps_count and wishes.rollout.canary:
        wishes.rollout.check_fleet(endpoint["ProductionVariants"][0]["DesiredInstanceCount"])
    for name in sorted(container.get("Environment", {}).keys() - environment.keys()):
        if name != WEIGHTS_VARIABLE:
            log.warning("This update drops %s; %s sets it again", name, FLAGS.get(name, "--env"))
    tags = if_allowed(api, "list_tags", ResourceArn=endpoint["EndpointArn"]).get("Tags", [])
    keys = {each["Key"] for each in tags if not each["Key"].startswith("aws:")}
    if lacking := sorted(keys - controls.tags.keys()):
        log.warning("What this update creates lacks the endpoint's tags %s", ", ".join(lacking))


def _check_network(ec2: Any, controls: Controls) -> None:
    with _using("--subnet"):
        subnets = ec2.describe_subnets(SubnetIds=controls.subnet)["Subnets"]
    with _using("--security-group"):
        groups = ec2.describe_security_groups(GroupIds=controls.security_group)["SecurityGroups"]
    if len(networks := sorted({each["VpcId"] for each in [*subnets, *groups]})) > 1:
        raise DeployError(f"--subnet and --security-group span {' and '.join(networks)}")
    if len(zones := {each["AvailabilityZone"] for each in subnets}) < 2:
        raise DeployError(f"every --subnet is in {min(zones)}, and SageMaker needs two zones")


def _check_alarms(cloudwatch: Any, wanted: list[str]) -> None:
    kinds = ["MetricAlarm", "CompositeAlarm"]
    found = cloudwatch.describe_alarms(AlarmNames=wanted, AlarmTypes=kinds)
    states = {a["AlarmName"]: a["StateValue"] for kind in kinds for a in found.get(f"{kind}s", ())}
    for name in wanted:
        if name not in states:
            raise DeployError(f"--alarm {name!r} does not exist in this region")
        if states[name] == "ALARM":
            raise DeployError(f"--alarm {name!r} is firing already, and would undo the update")


@contextmanager
def _using(what: str) -> Iterator[None]:
    from botocore.exceptions import ClientError

    try:
        yield
    except ClientError as fault:
        raise DeployError(f"cannot use {what}: {fault}") from fault
