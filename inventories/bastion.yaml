# Hosts on a private network, behind a machine that SSH can reach.
name: private
hosts:
  - 10.78.0.[2-4]
ssh:
  jump: bastion
