"""An endpoint's autoscaling, saved so that it can be put back.

SageMaker refuses most changes to a variant that is being scaled. Ending the scaling also deletes
its policies and schedules, including any that were added by hand.
"""

from dataclasses import dataclass
from typing import Any

from neuron_mixtral.deploy.deployment import scaling_target
from neuron_mixtral.deploy.upload import listed


@dataclass(frozen=True)
class Autoscaling:
    target: dict[str, Any]
    policies: list[dict[str, Any]]
    schedules: list[dict[str, Any]]

    @staticmethod
    def read(client: Any, name: str) -> "Autoscaling | None":
        where = scaling_target(name)
        found = client.describe_scalable_targets(
            ServiceNamespace=where["ServiceNamespace"], ResourceIds=[where["ResourceId"]]
        )
        if not found["ScalableTargets"]:
            return None
        return Autoscaling(
            found["ScalableTargets"][0],
            listed(client, "describe_scaling_policies", "ScalingPolicies", **where),
            listed(client, "describe_scheduled_actions", "ScheduledActions", **where),
        )

    @property
    def flags(self) -> str:
        return "--instances {MinCapacity} --max-instances {MaxCapacity}".format_map(self.target)

    @property
    def names(self) -> set[str]:
        names = {policy["PolicyName"] for policy in self.policies}
        return names | {schedule["ScheduledActionName"] for schedule in self.schedules}

    def restore(self, client: Any) -> None:
        for operation, descriptions in (
            ("register_scalable_target", [self.target]),
            ("put_scaling_policy", self.policies),
            ("put_scheduled_action", self.schedules),
        ):
            # A description is the request that made it, and more. AWS chooses the role itself.
            model = client.meta.service_model.operation_model(
                client.meta.method_to_api_mapping[operation]
            )
            taken = model.input_shape.members.keys() - {"RoleARN"}
            for each in descriptions:
                getattr(client, operation)(**{key: each[key] for key in each.keys() & taken})
