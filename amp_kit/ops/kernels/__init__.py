"""Each kernel's arguments and its twin in plain torch. kernels/ops has the same files in C++."""
