# The workers of a SageMaker HyperPod cluster, through Systems Manager.
name: lab
hyperpod:
  region: us-east-1
  cluster: lab
  groups: [workers]
  ssm: true
ssh:
  user: ubuntu
