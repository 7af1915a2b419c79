"""`neuron-mixtral deploy`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from neuron_mixtral.cli import serve
from neuron_mixtral.cli.options import Json
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.loading import artifact as artifacts


def deploy(
    artifact: Annotated[Path | None, Argument(help="A folder written by `compile`.")] = None,
    image: Annotated[str | None, Option(help="The server's image, in your ECR.")] = None,
    role: Annotated[str | None, Option(help="The ARN of the role that SageMaker assumes.")] = None,
    bucket: Annotated[str | None, Option(help="An S3 bucket in the endpoint's region.")] = None,
    name: Annotated[str, Option(help="The endpoint's name.")] = "neuron-mixtral",
    region: Annotated[str | None, Option(help="[default: that of your AWS profile]")] = None,
    instance: Annotated[str | None, Option(help="[default: the one compiled for]")] = None,
    instances: Annotated[
        int | None, Option(min=1, help="[default: 1, or in an update those running]")
    ] = None,
    max_instances: Annotated[int | None, Option(min=1, help="Autoscale up to this.")] = None,
    env: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For the server; may be repeated.")
    ] = None,
    weights: Annotated[str | None, Option(help="Weights other than the artifact's own.")] = None,
    update: Annotated[bool, Option("--update", help="Replace a running endpoint's model.")] = False,
    delete: Annotated[bool, Option("--delete", help="Remove the endpoint called --name.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the requests; send none.")] = False,
    as_json: Json = False,
) -> None:
    """Upload a compiled folder and its weights, and create a SageMaker endpoint for them."""
    if delete:
        others = artifact, image, role, bucket, instance, max_instances, env, weights
        if any(others) or instances or update or dry_run:
            raise SettingsError("--delete takes only --name and --region")
        _delete(name, region, as_json)
        return
    if artifact is None or image is None or role is None or bucket is None:
        raise SettingsError("deploy needs ARTIFACT, --image, --role and --bucket")
    if unpaired := [pair for pair in env or () if "=" not in pair]:
        raise SettingsError(f"--env takes NAME=VALUE, not {unpaired[0]!r}")
    environment = dict(pair.split("=", 1) for pair in env or ())
    compiled = artifacts.read(artifact)
    serve.check_environment(environment, compiled)

    from neuron_mixtral.deploy.deployment import Wishes, describe
    from neuron_mixtral.deploy.image import check_region, check_sdk
    from neuron_mixtral.deploy.sagemaker import SageMaker

    wishes = Wishes(
        name, image, role, bucket, instance, instances, max_instances, environment, weights, update
    )
    planned = describe(compiled, wishes, download=False)
    check_sdk(image, compiled)
    if named := region or os.environ.get("AWS_DEFAULT_REGION"):  # a profile's is checked later
        check_region(image, named)
    artifacts.verify_files(compiled)
    if dry_run:
        upload = {"to": f"s3://{bucket}/{planned.prefix}", "files": sorted(planned.files)}
        print(json.dumps({"upload": upload, **planned.requests}, indent=None if as_json else 2))
        return
    sagemaker = SageMaker(region)
    deployed = sagemaker.deploy(planned, lambda: describe(compiled, wishes, download=True))
    model = deployed.requests["create_model"]["ModelName"]
    if as_json:
        print(json.dumps({"endpoint": name, "region": sagemaker.region, "model": model}))
    else:
        print(f"Endpoint {name} is in service in {sagemaker.region}, with model {model}.")


def _delete(name: str, region: str | None, as_json: bool) -> None:
    from neuron_mixtral.deploy.deployment import check_name
    from neuron_mixtral.deploy.sagemaker import SageMaker

    check_name(name)
    gone = SageMaker(region).delete(name)
    kept = "The files in S3, under neuron-mixtral/, are kept."
    print(json.dumps({"deleted": gone}) if as_json else f"Deleted {', '.join(gone)}. {kept}")
