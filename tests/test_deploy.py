"""`deploy` against moto. botocore validates every request against AWS's own service models."""

import json
import os
import shutil

import boto3
import botocore.session
import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from botocore.validate import validate_parameters
from moto import mock_aws
from moto.sagemaker.models import FakeEndpointConfig

from neuron_mixtral import NeuronMixtral
from neuron_mixtral.deploy import sagemaker, upload
from neuron_mixtral.deploy.deployment import scaling_target
from tests import commands

WHERE = (
    *("--image", "123456789012.dkr.ecr.us-east-2.amazonaws.com/neuron-mixtral:1"),
    *("--role", "arn:aws:iam::123456789012:role/endpoint", "--bucket", "models"),
)


class Aws:
    """Records each call, and lets a test answer some in moto's place."""

    def __init__(self, monkeypatch):
        self.calls, self.answers = [], {}
        self.s3, self.api = boto3.client("s3"), boto3.client("sagemaker")
        self.s3.create_bucket(
            Bucket="models", CreateBucketConfiguration={"LocationConstraint": "us-east-2"}
        )
        original = BaseClient._make_api_call

        def call(client, operation, arguments):
            self.calls.append((operation, arguments))
            model = client.meta.service_model.operation_model(operation)
            validate_parameters(arguments, model.input_shape)
            answer = self.answers.get(operation, lambda send, _: send())
            return answer(lambda: original(client, operation, arguments), arguments)

        monkeypatch.setattr(BaseClient, "_make_api_call", call)

    def sent(self, operation):
        return [arguments for name, arguments in self.calls if name == operation]

    def models(self):
        return [model["ModelName"] for model in self.api.list_models()["Models"]]


@pytest.fixture
def aws(monkeypatch):
    monkeypatch.setattr(sagemaker, "POLL_SECONDS", 0)
    # moto's list of instance types predates Inferentia2. A test below checks against botocore's.
    monkeypatch.setattr(FakeEndpointConfig, "validate_instance_type", lambda *_: None)
    with mock_aws():
        yield Aws(monkeypatch)


@pytest.fixture
def artifact(sdk, talker, tmp_path):
    return commands.compile_small(talker.path, tmp_path / "artifact", "--instance", "inf2.xlarge")


def deploy(artifact, *flags):
    return commands.run("deploy", artifact, *WHERE, "--json", *flags)


def refusal(*_):
    raise ClientError({"Error": {"Code": "ResourceLimitExceeded", "Message": "quota is 0"}}, "Op")


def test_what_is_uploaded_runs_as_the_container_would_see_it(aws, artifact, talker, tmp_path):
    [planned] = deploy(artifact, "--dry-run", "--max-instances", "3").records()
    assert aws.calls == []
    deploy(artifact, "--max-instances", "3").records()
    for name in planned.keys() - {"upload"}:
        assert aws.sent(name.title().replace("_", "")) == [planned[name]]

    container = planned["create_model"]["PrimaryContainer"]
    source = container["ModelDataSource"]["S3DataSource"]
    assert (source["S3DataType"], source["CompressionType"]) == ("S3Prefix", "None")
    prefix, folder = source["S3Uri"].removeprefix("s3://models/"), tmp_path / "opt"
    for item in aws.s3.list_objects_v2(Bucket="models", Prefix=prefix)["Contents"]:
        path = folder / item["Key"].removeprefix(prefix)
        path.parent.mkdir(parents=True, exist_ok=True)
        aws.s3.download_file("models", item["Key"], path)
    weights = container["Environment"]["NEURON_MIXTRAL_WEIGHTS"].replace(
        "/opt/ml/model", str(folder)
    )
    with NeuronMixtral.from_pretrained(folder, backend="neuron", weights=weights) as model:
        assert model.generate("Hello", max_new_tokens=3).token_ids == talker.greedy([1, 22557], 3)


@pytest.mark.parametrize(("instance", "volume"), [("inf2.8xlarge", 64), ("trn1.2xlarge", None)])
def test_each_instance_gets_its_settings_in_values_that_aws_lists(
    sdk, mixtral, tmp_path, instance, volume
):
    flags = "--target", instance[:4], "--with-weights"
    artifact = commands.compile_small(mixtral.path, tmp_path / "artifact", *flags)
    assert "pass --instance" in deploy(artifact, "--dry-run").error()
    [planned] = deploy(
        artifact, "--dry-run", "--instance", instance, "--max-instances", 2
    ).records()
    [variant] = planned["create_endpoint_config"]["ProductionVariants"]
    assert variant.get("VolumeSizeInGB") == volume
    assert not any(name.startswith("checkpoint") for name in planned["upload"]["files"])

    def allowed(service, shape):
        return botocore.session.get_session().get_service_model(service).shape_for(shape).enum

    policy = planned["put_scaling_policy"]["TargetTrackingScalingPolicyConfiguration"]
    [metric] = policy["PredefinedMetricSpecification"].values()
    assert metric in allowed("application-autoscaling", "MetricType")
    assert variant["InstanceType"] in allowed("sagemaker", "ProductionVariantInstanceType")
    assert variant["RoutingConfig"]["RoutingStrategy"] in allowed("sagemaker", "RoutingStrategy")
    versions = allowed("sagemaker", "ProductionVariantInferenceAmiVersion")
    assert variant["InferenceAmiVersion"] in [name for name in versions if "neuron" in name]


def test_an_interrupted_upload_resumes_part_by_part(aws, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 * 2**20)
    files = {"small": tmp_path / "small", "large": tmp_path / "large"}
    files["small"].write_bytes(b"x")
    files["large"].write_bytes(os.urandom(12 * 2**20))
    aws.answers["UploadPart"] = lambda send, a: refusal() if a["PartNumber"] == 3 else send()
    with pytest.raises(ClientError):
        upload.upload(aws.s3, "models", "p/", files)
    aws.answers.clear()
    aws.calls.clear()
    upload.upload(aws.s3, "models", "p/", files)
    assert ([a["PartNumber"] for a in aws.sent("UploadPart")], aws.sent("PutObject")) == ([3], [])
    stored = aws.s3.get_object(Bucket="models", Key="p/large", ChecksumMode="ENABLED")["Body"]
    assert stored._raw_stream.read() == files["large"].read_bytes()


def test_update_and_delete(aws, artifact):
    assert "no endpoint neuron-mixtral in us-east-2" in deploy(artifact, "--update").error()
    [first] = deploy(artifact, "--max-instances", "2").records()
    [other] = deploy(artifact, "--name", "neuron-mixtral-2").records()
    assert "pass --update" in deploy(artifact).error()

    def update_endpoint(_, arguments):  # moto has none
        aws.api.delete_endpoint(EndpointName=arguments["EndpointName"])
        return aws.api.create_endpoint(**{k: v for k, v in arguments.items() if "Name" in k})

    aws.answers["UpdateEndpoint"] = update_endpoint
    aws.calls.clear()
    changed = "--update", "--env", "NEURON_MIXTRAL_DEADLINE=55"
    assert "--instances 1 --max-instances 2 keeps it" in deploy(artifact, *changed).error()
    [second] = deploy(artifact, *changed, "--instances", "2", "--max-instances", "4").records()
    assert aws.sent("UpdateEndpoint")[0]["RetainAllVariantProperties"]
    assert (len(aws.sent("UpdateEndpoint")), aws.sent("PutObject")) == (1, [])
    assert second["model"] != first["model"]
    assert sorted(aws.models()) == sorted([second["model"], other["model"]])
    scaling = boto3.client("application-autoscaling")
    [target] = scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    assert target["MaxCapacity"] == 4

    assert len(commands.run("deploy", "--delete", "--json").records()[0]["deleted"]) == 3
    assert aws.models() == [other["model"]]
    assert not scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    assert "there is no endpoint" in commands.run("deploy", "--delete").error()


def test_a_failed_deploy_names_the_cause_and_what_it_left(aws, artifact):
    aws.answers["CreateEndpoint"] = refusal
    error = deploy(artifact).error()
    assert "quota is 0" in error
    assert f"model {aws.models()[0]}; endpoint config" in error and "billed" not in error

    states = iter(["Creating", "Creating", "Failed", "Failed"])
    aws.answers = {
        "DescribeEndpoint": lambda send, _: (
            send() | {"EndpointStatus": next(states), "FailureReason": "no ping"}
        )
    }
    error = deploy(artifact).error()
    assert "is Failed: no ping" in error and "/aws/sagemaker/Endpoints/neuron-mixtral" in error
    assert "endpoint neuron-mixtral, which is billed" in error
    assert "--delete first" in deploy(artifact, "--update").error()


def test_it_waits_for_a_new_config_and_for_an_endpoint_that_is_changing(aws, artifact):
    def late_config(send, _):
        if len(aws.sent("CreateEndpoint")) < 3:
            raise ClientError({"Error": {"Message": "Could not find endpoint configuration"}}, "Op")
        return send()

    aws.answers["CreateEndpoint"] = late_config
    deploy(artifact).records()
    states = ["InService", "Creating", "Creating"]
    aws.answers["DescribeEndpoint"] = lambda send, _: send() | {"EndpointStatus": states.pop()}
    aws.answers["DeleteEndpoint"] = lambda send, _: refusal() if states else send()
    assert len(commands.run("deploy", "--delete", "--json").records()[0]["deleted"]) == 3


def test_a_compiler_newer_than_the_image_is_refused(
    aws, sdk, mixtral, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("STAND_IN_VERSION", "2.27.5334.0")
    artifact = commands.compile_small(mixtral.path, tmp_path / "a", "--instance", "inf2.xlarge")
    repository = WHERE[1].removesuffix("1")
    for tag in ("sdk2.31.1-1", "2.9.0-neuronx-py312-sdk2.31.1-ubuntu24.04"):
        assert "SDK came with 2.26" in deploy(artifact, "--image", repository + tag).error()
    assert aws.calls == []
    deploy(artifact, "--dry-run").records()  # its tag names no SDK
    assert "may not start on the driver" not in caplog.text
    deploy(artifact, "--dry-run", "--image", repository + "sdk2.32.0-1").records()
    assert "SDK 2.32 may not start on the driver" in caplog.text


def test_an_image_from_another_region_is_refused(aws, artifact, tmp_path, monkeypatch):
    message = "the image is in us-east-2, but the endpoint in eu-west-1"
    assert message in deploy(artifact, "--dry-run", "--region", "eu-west-1").error()
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    assert message in deploy(artifact, "--dry-run").error()
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    (tmp_path / "config").write_text("[default]\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert message in deploy(artifact).error()
    assert aws.calls == []


def test_an_update_that_rolls_back_is_a_failure(aws, artifact, caplog):
    [first] = deploy(artifact, "--env", "OLD=1").records()
    aws.answers["UpdateEndpoint"] = lambda *_: {}
    assert "went back to its old model" in deploy(artifact, "--update", "--env", "A=b").error()
    assert first["model"] in aws.models()
    assert "This update drops OLD;" in caplog.text


def scaling_rules():
    """All of the autoscaling, less what AWS makes up anew each time."""
    client, where = boto3.client("application-autoscaling"), {"ServiceNamespace": "sagemaker"}
    return [
        {k: v for k, v in rule.items() if not k.endswith(("ARN", "CreationTime", "Alarms"))}
        for rule in client.describe_scalable_targets(**where)["ScalableTargets"]
        + client.describe_scaling_policies(**where)["ScalingPolicies"]
        + client.describe_scheduled_actions(**where)["ScheduledActions"]
    ]


def test_a_failed_change_leaves_the_autoscaling_as_it_was(aws, artifact, caplog):
    deploy(artifact, "--instances", "2", "--max-instances", "5").records()
    client, target = boto3.client("application-autoscaling"), scaling_target("neuron-mixtral")
    night = {"Schedule": "cron(0 22 * * ? *)", "ScalableTargetAction": {"MaxCapacity": 2}}
    client.put_scheduled_action(**target, ScheduledActionName="night", **night)
    before = scaling_rules()
    assert len(before) == 3

    def deregister(send, _):  # as AWS documents, and moto does not
        client.delete_scaling_policy(**target, PolicyName="neuron-mixtral-concurrency")
        client.delete_scheduled_action(**target, ScheduledActionName="night")
        return send()

    def interrupt(*_):
        raise KeyboardInterrupt

    aws.answers["DeregisterScalableTarget"] = deregister
    update = "--update", "--env", "A=b", "--instances", "1", "--max-instances"
    for answer, most, message in [
        (lambda *_: {}, 9, "went back to its old model"),
        (lambda *_: {}, 1, "went back to its old model"),
        (refusal, 9, "quota is 0"),
        (interrupt, 9, "interrupted"),
    ]:
        aws.answers["UpdateEndpoint"] = answer
        error = deploy(artifact, *update, most).error()
        assert message in error and "without its autoscaling" not in error
        assert scaling_rules() == before
    assert "drops the scaling rules night" in caplog.text
    aws.answers["DeleteEndpoint"] = refusal
    assert "quota is 0" in commands.run("deploy", "--delete").error()
    assert scaling_rules() == before
    assert len(aws.sent("DeregisterScalableTarget")) == 5

    aws.answers["RegisterScalableTarget"] = refusal
    assert "needs an update with --instances 2 --max-instances 5" in (
        deploy(artifact, *update, 9).error()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--role", "endpoint"), "--role must look like"),
        (("--bucket", "s3://models"), "with no s3://"),
        (("--bucket", "absent"), "bucket absent"),
        (("--name", "my_endpoint"), "letters, digits and inner hyphens"),
        (("--instance", "trn1.2xlarge"), "has trn1 chips, but target is inf2"),
        (("--instances", "3", "--max-instances", "2"), "below --instances"),
        (("--env", "NOVALUE"), "NAME=VALUE"),
        (("--env", "MAX_BATCH_SIZE=16"), "compiled with batch_size 3, not 16"),
        (("--env", "NEURON_MIXTRAL_DEADLINE=soon"), "--env deadline"),
        (("--env", "NEURON_MIXTRAL_DIALECT=vllm"), "dialect must be one of"),
        (("--weights", "/absent"), "cannot find the weights"),
        (("--delete",), "--delete takes only"),
    ],
)
def test_bad_input_creates_nothing(aws, artifact, flags, message):
    assert message in deploy(artifact, *flags).error()
    assert all(name.startswith(("Describe", "Head")) for name, _ in aws.calls)


def test_the_index_in_use_is_uploaded_and_no_other_copy_of_the_weights(artifact, talker, tmp_path):
    folder = shutil.copytree(talker.path, tmp_path / "tuned")
    (folder / "model.safetensors").rename(folder / "output-1.safetensors")
    for index, shard in (
        ("model.safetensors", "output-1.safetensors"),
        ("pytorch_model.bin", "1.bin"),
    ):
        (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": {"x": shard}}))
    (folder / "1.bin").touch()
    files = deploy(artifact, "--dry-run", "--weights", folder).records()[0]["upload"]["files"]
    assert [name for name in files if "safetensors" in name or ".bin" in name] == [
        "checkpoint/model.safetensors.index.json",
        "checkpoint/output-1.safetensors",
    ]


def test_an_artifact_without_neffs_is_refused(mixtral, tmp_path):
    artifact = commands.compile_small(mixtral.path, tmp_path / "artifact", "--hlo-only")
    assert "has no NEFFs" in deploy(artifact, "--dry-run").error()
