import os

# The tests run on whichever device is there; on the CPU, some need two.
os.environ.setdefault("CPU_NUM_DEVICES", "2")
