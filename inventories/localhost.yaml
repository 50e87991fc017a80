# This machine alone, without SSH. Everything listens on loopback only.
hosts: [localhost]
