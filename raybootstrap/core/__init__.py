"""What both the control machine and the hosts decide with. Pure, and needs only Python 3.8's standard library."""
