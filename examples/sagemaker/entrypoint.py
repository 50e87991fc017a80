"""Hand this folder to SageMaker, with this file as its entry point. Run ./bundle first."""

import os
import sys

from offline import install_bundle

os.chdir(os.path.dirname(os.path.abspath(__file__)))
install_bundle()

from raybootstrap.cli.main import main  # noqa: E402

# Hyperparameters are read from SageMaker's own file, and follow the command as arguments.
sys.argv = ["raybootstrap", "sagemaker", "--launcher", "torch", "--", "python", "train.py"]
main()
