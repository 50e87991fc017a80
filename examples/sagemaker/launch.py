"""Uploads this folder and creates a training job for it, with boto3 alone. Run ./bundle first.

python launch.py --image ECR_URI --role ROLE_ARN --bucket BUCKET --instances 2 steps=200
"""

import argparse
import time
from pathlib import Path

import boto3

FOLDER = Path(__file__).resolve().parent


def launch(options: argparse.Namespace) -> str:
    name = f"raybootstrap-{time.strftime('%Y%m%d-%H%M%S')}"
    s3 = boto3.client("s3")
    for file in options.folder.rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts:
            s3.upload_file(str(file), options.bucket, f"{name}/code/{file.relative_to(options.folder).as_posix()}")
    code = {"S3DataType": "S3Prefix", "S3Uri": f"s3://{options.bucket}/{name}/code/"}
    boto3.client("sagemaker").create_training_job(
        TrainingJobName=name,
        RoleArn=options.role,
        AlgorithmSpecification={
            "TrainingImage": options.image,
            "TrainingInputMode": "File",
            # As the container's own entry point, the script gets SageMaker's SIGTERM.
            "ContainerEntrypoint": ["python", "/opt/ml/input/data/code/entrypoint.py"],
        },
        HyperParameters=dict(pair.split("=", 1) for pair in options.hyperparameters),
        InputDataConfig=[{"ChannelName": "code", "DataSource": {"S3DataSource": code}}],
        OutputDataConfig={"S3OutputPath": f"s3://{options.bucket}/"},
        ResourceConfig={"InstanceType": options.type, "InstanceCount": options.instances, "VolumeSizeInGB": 100},
        StoppingCondition={"MaxRuntimeInSeconds": round(options.hours * 3600)},
    )
    return name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for required in ("--image", "--role", "--bucket"):
        parser.add_argument(required, required=True)
    parser.add_argument("--type", default="ml.g5.12xlarge")
    parser.add_argument("--instances", type=int, default=2)
    parser.add_argument("--hours", type=float, default=1)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("hyperparameters", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    if not any(options.folder.glob("wheels/raybootstrap/*.whl")):
        parser.error(f"{options.folder} has no wheels. Run ./bundle first.")
    print(launch(options))
