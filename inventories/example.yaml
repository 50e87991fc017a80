# Four machines that `ssh gpu01` to `ssh gpu04` already reach. Only `hosts` is required.
name: lab
hosts:
  - gpu[01-04]

# head: gpu01                                  # default: the first host
# ssh: {user: ubuntu, key: ~/.ssh/id_ed25519}  # default: what `ssh HOST` would use
# python: /opt/conda/envs/train/bin/python     # default: the one that has Ray
# gpus: 8                                      # any other count is then an error
# network: 10.78.0.0/24                        # default: the fastest that works
