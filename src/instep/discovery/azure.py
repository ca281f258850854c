"""Azure ML, whose ranks come from Open MPI."""

import dataclasses

from instep.discovery.topology import Env, Found, Topology, text


def surround(topology: Topology, env: Env) -> Topology:
    if not text(env, "AZUREML_EXPERIMENT_ID"):
        return topology
    several = text(env, "AZ_BATCH_MASTER_NODE")  # host:port, where the port is not ours
    master = several and Found(several.value.rsplit(":", 1)[0], several.origin)
    return dataclasses.replace(topology, source="azureml").told(
        master_addr=master or text(env, "AZ_BATCHAI_MPI_MASTER_NODE"),
        master_port=Found(6105, "the default on Azure ML"),
        job_id=text(env, "AZUREML_RUN_ID"),
    )
