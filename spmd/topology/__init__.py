"""The hosts, cores, devices and links of a cluster, and measuring them."""
