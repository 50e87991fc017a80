all:
  vars:
    ansible_user: ops
  hosts:
    login:
      ansible_user: admin
  children:
    training:
      vars:
        ansible_user: nobody
        ansible_ssh_common_args: -o ProxyJump=me@bastion:2200
      children:
        gpus:
          vars:
            ansible_user: ubuntu
          hosts:
            gpu[01:02]:
            big:
              ansible_host: 10.0.0.9
              ansible_port: 2222
              ansible_user: root
spares:
  hosts: spare:8
