"""Creates, updates and deletes a SageMaker endpoint. Every step can be run again."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from neuron_mixtral.deploy.autoscaling import Autoscaling
from neuron_mixtral.deploy.deployment import (
    WEIGHTS_VARIABLE,
    Deployment,
    Wishes,
    policy_name,
    scaling_target,
)
from neuron_mixtral.deploy.image import check_region
from neuron_mixtral.deploy.upload import listed, upload
from neuron_mixtral.errors import DeployError

log = logging.getLogger(__name__)

POLL_SECONDS = 15.0
_VISIBILITY_TRIES = 5
_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


class SageMaker:
    def __init__(self, region: str | None) -> None:
        try:
            import boto3
        except ImportError:
            raise DeployError("deploy needs boto3: run pip install boto3") from None
        self._left: list[str] = []  # what exists because of this run
        with self._explained():
            session = boto3.Session(region_name=region)
            self.region = session.region_name
            if not self.region:
                raise DeployError("no AWS region is set: pass --region, or set AWS_DEFAULT_REGION")
            self._s3, self._api = session.client("s3"), session.client("sagemaker")
            self._scaling = session.client("application-autoscaling")

    def deploy(self, planned: Deployment, fetch: Callable[[], Deployment]) -> Deployment:
        """`fetch` may download weights, so it is called once the cheap checks have passed."""
        wishes, name = planned.wishes, planned.wishes.name
        check_region(wishes.image, self.region)
        with self._explained(name):
            before = self._check_endpoint(name, wishes.update)
            scaled = Autoscaling.read(self._scaling, name) if before else None
            if scaled and None in (wishes.instances, wishes.max_instances):
                raise DeployError(
                    f"endpoint {name} autoscales: {scaled.flags} keeps it so, and two equal "
                    "numbers end that"
                )
            if before:
                self._warn_of_dropped_variables(before["EndpointConfigName"], wishes)
            self._check_bucket(wishes.bucket)
            deployment = fetch()
            requests = deployment.requests
            self._left.append(f"files under s3://{wishes.bucket}/{deployment.prefix}")
            upload(self._s3, wishes.bucket, deployment.prefix, deployment.files)

            version = requests["create_model"]["ModelName"]
            if not self._find("describe_model", ModelName=version):
                self._api.create_model(**requests["create_model"])
            self._left.append(f"model {version}")
            if not self._find("describe_endpoint_config", EndpointConfigName=version):
                self._api.create_endpoint_config(**requests["create_endpoint_config"])
            self._left.append(f"endpoint config {version}")

            is_changed = before is not None and before["EndpointConfigName"] != version
            in_the_way = scaled if is_changed or not wishes.autoscales else None
            if in_the_way and (dropped := in_the_way.names - {policy_name(name)}):
                log.warning("This update drops the scaling rules %s", ", ".join(sorted(dropped)))
            with self._without(in_the_way, name):
                if before is None:
                    self._start("create_endpoint", requests["create_endpoint"])
                elif is_changed:
                    self._start("update_endpoint", requests["update_endpoint"])
                self._left.append(f"endpoint {name}, which is billed while it has instances")
                self._require_serving(name, version)
                for operation in ("register_scalable_target", "put_scaling_policy"):
                    if operation in requests:
                        getattr(self._scaling, operation)(**requests[operation])
            self._delete_versions(name, keep=version)
            return deployment

    def delete(self, name: str) -> list[str]:
        """Remove the endpoint and what `deploy` made for it, but not its files. Lists what went."""
        with self._explained():
            gone = []
            if self._settled(name):  # SageMaker refuses to delete one that is changing
                with self._without(Autoscaling.read(self._scaling, name), name):
                    self._api.delete_endpoint(EndpointName=name)
                gone.append(f"endpoint {name}")
            gone += self._delete_versions(name, keep=None)
            if not gone:
                raise DeployError(f"there is no endpoint {name} in {self.region}")
            return gone

    def _check_endpoint(self, name: str, update: bool) -> dict[str, Any] | None:
        found = self._settled(name)
        if found is None:
            if update:
                raise DeployError(f"there is no endpoint {name} in {self.region} to update")
            return None
        if found["EndpointStatus"] == "Failed":
            raise DeployError(f"endpoint {name} has failed; remove it with --delete first")
        if not update:
            raise DeployError(f"endpoint {name} exists; pass --update, or another --name")
        return found

    def _check_bucket(self, bucket: str) -> None:
        try:
            headers = self._s3.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
        except self._s3.exceptions.ClientError as fault:
            raise DeployError(f"cannot use bucket {bucket}: {fault}") from fault
        if (region := headers.get("x-amz-bucket-region", self.region)) != self.region:
            raise DeployError(f"bucket {bucket} is in {region}, but the endpoint in {self.region}")

    def _warn_of_dropped_variables(self, version: str, wishes: Wishes) -> None:
        model = self._find("describe_model", ModelName=version) or {}
        had = model.get("PrimaryContainer", {}).get("Environment", {})
        if dropped := sorted(had.keys() - {*wishes.environment, WEIGHTS_VARIABLE}):
            log.warning("This update drops %s; --env sets them again", ", ".join(dropped))

    @contextmanager
    def _without(self, scaled: Autoscaling | None, name: str) -> Iterator[None]:
        """End the autoscaling, and put it back if the block fails: the endpoint is still live."""
        if scaled is None:
            yield
            return
        self._scaling.deregister_scalable_target(**scaling_target(name))
        try:
            yield
        except BaseException:
            try:
                scaled.restore(self._scaling)
                log.warning("The autoscaling of endpoint %s is back as it was", name)
            except Exception as fault:  # as while it is still updating
                self._left.append(
                    f"the endpoint without its autoscaling, which could not be put back ({fault}) "
                    f"and needs an update with {scaled.flags}"
                )
            raise

    def _settled(self, name: str) -> dict[str, Any] | None:
        """The endpoint once it has stopped changing, or None if there is none."""
        began, shown = time.monotonic(), None
        while found := self._find("describe_endpoint", EndpointName=name):
            if found["EndpointStatus"] not in _BUSY:
                break
            state = found["EndpointStatus"], int(time.monotonic() - began) // 60
            if state != shown:
                log.info("Endpoint %s: %s, %d min", name, *(shown := state))
            time.sleep(POLL_SECONDS)
        return found

    def _start(self, operation: str, request: dict[str, Any]) -> None:
        """A config that was just created may take a moment to be visible."""
        for _ in range(_VISIBILITY_TRIES):
            if self._find(operation, **request) is not None:
                return
            time.sleep(POLL_SECONDS / 5)
        getattr(self._api, operation)(**request)

    def _require_serving(self, name: str, version: str) -> None:
        found = self._settled(name) or {"EndpointStatus": "gone"}
        status = found["EndpointStatus"]
        if status == "InService" and found["EndpointConfigName"] == version:
            return
        state = "went back to its old model" if status == "InService" else f"is {status}"
        raise DeployError(
            f"endpoint {name} {state}: {found.get('FailureReason', 'no reason was given')}\n"
            f"The server's log is in CloudWatch, in /aws/sagemaker/Endpoints/{name}"
        )

    def _delete_versions(self, name: str, keep: str | None) -> list[str]:
        gone = []
        for kind, field in (("endpoint_config", "EndpointConfig"), ("model", "Model")):
            for item in listed(self._api, f"list_{kind}s", f"{field}s", NameContains=name):
                found = item[f"{field}Name"]
                if found != keep and re.fullmatch(f"{name}-[0-9a-f]{{8}}", found):
                    getattr(self._api, f"delete_{kind}")(**{f"{field}Name": found})
                    gone.append(f"{kind.replace('_', ' ')} {found}")
        return gone

    def _find(self, operation: str, **arguments: str) -> dict[str, Any] | None:
        try:
            return getattr(self._api, operation)(**arguments)
        except self._api.exceptions.ClientError as fault:
            # SageMaker has no code of its own for this.
            if "Could not find" in fault.response["Error"].get("Message", ""):
                return None
            raise

    @contextmanager
    def _explained(self, name: str | None = None) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError, DeployError, OSError, KeyboardInterrupt) as fault:
            message = "interrupted" if isinstance(fault, KeyboardInterrupt) else str(fault)
            if self._left:
                message += (
                    f"\nLeft behind: {'; '.join(self._left)}.\nA new run reuses these (with "
                    f"--update, if the endpoint exists). `deploy --delete --name {name}` removes "
                    "all but the files."
                )
            raise DeployError(message) from fault
