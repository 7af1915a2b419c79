"""Ways of calling boto3 that several steps share."""

import logging
from typing import Any

log = logging.getLogger(__name__)


def listed(client: Any, operation: str, field: str, **arguments: Any) -> list[dict[str, Any]]:
    """The items on every page of a listing."""
    pages = client.get_paginator(operation).paginate(**arguments)
    return [item for page in pages for item in page.get(field, [])]


def find(sagemaker: Any, operation: str, **arguments: Any) -> dict[str, Any] | None:
    try:
        return getattr(sagemaker, operation)(**arguments)
    except sagemaker.exceptions.ClientError as fault:
        # SageMaker has no code of its own for this.
        if "Could not find" in fault.response["Error"].get("Message", ""):
            return None
        raise


def if_allowed(client: Any, operation: str, **arguments: Any) -> dict[str, Any]:
    """Look for traces of a feature. Those who never use it need no permission to."""
    try:
        return getattr(client, operation)(**arguments)
    except client.exceptions.ClientError as fault:
        if not fault.response["Error"].get("Code", "").startswith("AccessDenied"):
            raise
        log.info("%s is not permitted, and was skipped", operation)
        return {}


def replay(client: Any, operation: str, description: dict[str, Any]) -> dict[str, Any]:
    """A description is the request that made it, and more. AWS chooses a role itself."""
    model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
    taken = description.keys() & model.input_shape.members.keys() - {"RoleARN"}
    return getattr(client, operation)(**{key: description[key] for key in taken})
