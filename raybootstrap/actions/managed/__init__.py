"""`sagemaker`: up, check and submit inside a training job, between containers that have no SSH."""
