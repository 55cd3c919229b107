"""Plans, each rank's shard, and the builder that places collectives."""
