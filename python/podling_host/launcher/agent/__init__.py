"""What runs on each host. The launcher sends these modules as text, so a bare host can run them:
they use only the standard library of Python 3.8."""
