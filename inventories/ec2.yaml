# The running instances that have this tag. docs/aws.md has the IAM policy.
name: lab
ec2:
  region: us-east-1
  tags: {cluster: lab}
  # address: public  # default: private
  # ssm: true        # reach them through Systems Manager instead
ssh:
  user: ubuntu
