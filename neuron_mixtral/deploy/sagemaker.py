"""Creates, updates and deletes a SageMaker endpoint. Every step can be run again."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from neuron_mixtral.deploy import names, preflight, stored_weights
from neuron_mixtral.deploy.autoscaling import Autoscaling
from neuron_mixtral.deploy.calls import find, if_allowed, listed
from neuron_mixtral.deploy.deployment import ERRORS_ALARM, Deployment, describe
from neuron_mixtral.deploy.image import check_region
from neuron_mixtral.deploy.scaling import WAKE_ALARM, WAKE_POLICY
from neuron_mixtral.deploy.upload import upload
from neuron_mixtral.deploy.wishes import Wishes
from neuron_mixtral.errors import DeployError
from neuron_mixtral.loading.artifact import Artifact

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
            self._client = cache(session.client)
            self._api, self._cloudwatch = self._client("sagemaker"), self._client("cloudwatch")
            self._scaling = self._client("application-autoscaling")

    def deploy(self, artifact: Artifact, wishes: Wishes, planned: Deployment) -> Deployment:
        """Weights on the hub are downloaded only once the cheap checks have passed."""
        name = wishes.name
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
                container = planned.requests["create_model"]["PrimaryContainer"]
                preflight.check_update(self._api, before, wishes, container["Environment"])
            preflight.check_account(self._client, self.region, wishes)
            s3, uri = self._client("s3"), wishes.weights_uri
            stored = stored_weights.inspect(s3, uri, artifact) if uri else None
            deployment = describe(artifact, wishes, download=True, stored=stored)
            for each in deployment.uploads.values():
                self._left.append(f"files under s3://{wishes.bucket}/{each.prefix}")
                upload(s3, wishes.bucket, each.prefix, each.files, wishes.controls)
            self._create("model", "Model", deployment.requests["create_model"])
            config = deployment.requests["create_endpoint_config"]
            self._create("endpoint_config", "EndpointConfig", config)
            self._move(wishes, deployment.requests, before, scaled)
            self._delete_versions(name, keep=config["EndpointConfigName"])
            if before:
                wakes = WAKE_ALARM in deployment.requests
                self._delete_alarms(name, keep=names.wake_name(name) if wakes else None)
            return deployment

    def _create(self, kind: str, field: str, request: dict[str, Any]) -> None:
        version = request[f"{field}Name"]
        found = find(self._api, f"describe_{kind}", **{f"{field}Name": version})
        if not found:
            getattr(self._api, f"create_{kind}")(**request)
        elif "Tags" in request:
            self._api.add_tags(ResourceArn=found[f"{field}Arn"], Tags=request["Tags"])
        self._left.append(f"{kind.replace('_', ' ')} {version}")

    def _move(
        self,
        wishes: Wishes,
        requests: dict[str, dict[str, Any]],
        before: dict[str, Any] | None,
        scaled: Autoscaling | None,
    ) -> None:
        """Bring the endpoint to the new config, and then scale it."""
        name, version = wishes.name, requests["create_model"]["ModelName"]
        is_changed = before is not None and before["EndpointConfigName"] != version
        in_the_way = scaled if is_changed or not wishes.autoscales else None
        ours = {names.policy_name(name), names.wake_name(name)}
        if in_the_way and (dropped := in_the_way.names - ours):
            log.warning("This update drops the scaling rules %s", ", ".join(sorted(dropped)))
        if before and wishes.controls.tags:
            self._api.add_tags(ResourceArn=before["EndpointArn"], **wishes.controls.tagging())
        if is_changed and ERRORS_ALARM in requests:
            self._put_alarm(requests[ERRORS_ALARM])
        with self._without(in_the_way, name):
            if before is None:
                self._start("create_endpoint", requests["create_endpoint"])
            elif is_changed:
                self._start("update_endpoint", requests["update_endpoint"])
            else:
                log.info("Endpoint %s runs this model already, so its instances stay", name)
            self._left.append(f"endpoint {name}, which is billed while it has instances")
            self._require_serving(name, version)
            if wishes.autoscales:
                self._scale(name, requests, None if in_the_way else scaled)

    def _scale(
        self, name: str, requests: dict[str, dict[str, Any]], existing: Autoscaling | None
    ) -> None:
        target = dict(requests["register_scalable_target"])
        if existing and (tags := target.pop("Tags", None)):  # only a new target takes them
            self._scaling.tag_resource(ResourceARN=existing.target["ScalableTargetARN"], Tags=tags)
        self._scaling.register_scalable_target(**target)
        self._scaling.put_scaling_policy(**requests["put_scaling_policy"])
        if WAKE_POLICY in requests:
            policy = self._scaling.put_scaling_policy(**requests[WAKE_POLICY])
            self._put_alarm(requests[WAKE_ALARM] | {"AlarmActions": [policy["PolicyARN"]]})
        elif existing and (wake := names.wake_name(name)) in existing.names:
            self._scaling.delete_scaling_policy(PolicyName=wake, **names.scaling_target(name))

    def _put_alarm(self, request: dict[str, Any]) -> None:
        """Made anew, since one that is overwritten keeps its tags and may still be firing."""
        name = request["AlarmName"]
        if self._cloudwatch.describe_alarms(AlarmNames=[name])["MetricAlarms"]:
            self._cloudwatch.delete_alarms(AlarmNames=[name])
        self._cloudwatch.put_metric_alarm(**request)
        self._left.append(f"alarm {name}")

    def _delete_alarms(self, name: str, keep: str | None) -> list[str]:
        ours = sorted({names.errors_alarm_name(name), names.wake_name(name)} - {keep})
        found = if_allowed(self._cloudwatch, "describe_alarms", AlarmNames=ours)
        if present := [alarm["AlarmName"] for alarm in found.get("MetricAlarms", ())]:
            self._cloudwatch.delete_alarms(AlarmNames=present)
        return [f"alarm {each}" for each in present]

    def delete(self, name: str) -> list[str]:
        """Remove the endpoint and what `deploy` made for it, but not its files. Lists what went."""
        with self._explained():
            gone = []
            if self._settled(name):  # SageMaker refuses to delete one that is changing
                with self._without(Autoscaling.read(self._scaling, name), name):
                    self._api.delete_endpoint(EndpointName=name)
                gone.append(f"endpoint {name}")
            gone += self._delete_versions(name, keep=None) + self._delete_alarms(name, keep=None)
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

    @contextmanager
    def _without(self, scaled: Autoscaling | None, name: str) -> Iterator[None]:
        """End the autoscaling, and put it back if the block fails: the endpoint is still live."""
        if scaled is None:
            yield
            return
        self._scaling.deregister_scalable_target(**names.scaling_target(name))
        try:
            yield
        except BaseException:
            try:
                scaled.restore(self._scaling, self._cloudwatch)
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
        while found := find(self._api, "describe_endpoint", EndpointName=name):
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
            if find(self._api, operation, **request) is not None:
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
