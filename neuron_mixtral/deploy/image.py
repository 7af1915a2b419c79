"""What an image's URI tells of it. SageMaker would find these faults only after a long upload."""

import logging
import re

from neuron_mixtral.errors import SettingsError
from neuron_mixtral.loading.artifact import Artifact

log = logging.getLogger(__name__)

# Minor versions, all of major version 2.
NEWEST_SDK_FOR_THE_AMI = 29  # the runtime of SDK 2.30 does not start on drivers up to 2.26
_SDK_AHEAD_OF_COMPILER = 5  # SDK 2.27 came with neuronx-cc 2.22, and so on up to 2.33


def check_region(image: str, region: str) -> None:
    found = re.match(r"\d+\.dkr\.ecr[^./]*\.([^./]+)\.", image)
    if found and found[1] != region:
        raise SettingsError(
            f"the image is in {found[1]}, but the endpoint in {region}, and SageMaker pulls only "
            f"from its own region: run scripts/push-image {region}"
        )


def check_sdk(image: str, artifact: Artifact) -> None:
    """scripts/push-image and AWS both put the SDK's version in the tag."""
    tagged = re.search(r":(?:[\w.-]+-)?sdk2\.(\d+)", image)
    if tagged is None:
        log.info("The image's tag names no SDK, so the artifact's compiler is not checked")
        return
    sdk, compiler = int(tagged[1]), re.match(r"2\.(\d+)", artifact.compiler_version or "")
    if compiler and int(compiler[1]) > (paired := sdk - _SDK_AHEAD_OF_COMPILER):
        raise SettingsError(
            f"{artifact.folder} was compiled by neuronx-cc {artifact.compiler_version}, but the "
            f"image's SDK came with 2.{paired}, and a runtime can refuse a newer compiler's NEFFs. "
            f"Compile with neuronx-cc==2.{paired}.*, or push an image with SDK "
            f"2.{int(compiler[1]) + _SDK_AHEAD_OF_COMPILER} or later."
        )
    if sdk > NEWEST_SDK_FOR_THE_AMI:
        log.warning(
            "The runtime of SDK 2.%d may not start on the driver that AWS documents for SageMaker. "
            "If it does not, push an image with SDK 2.%d.",
            *(sdk, NEWEST_SDK_FOR_THE_AMI),
        )
