"""Test hosts in Linux namespaces, with a real sshd and no route out."""
