"""The environment that SageMaker gives a training script."""

import json


def job(channels, host=1, hosts=2, mode="File"):
    """`channels` maps a name to its folder and its distribution."""
    config = {
        name: {"TrainingInputMode": mode, "S3DistributionType": kind, "RecordWrapperType": "None"}
        for name, (_, kind) in channels.items()
    }
    return {
        "SM_HOSTS": json.dumps([f"algo-{number + 1}" for number in range(hosts)]),
        "SM_CURRENT_HOST": f"algo-{host}",
        "SM_CHANNELS": json.dumps(list(channels)),
        "SM_INPUT_DATA_CONFIG": json.dumps(config),
        **{f"SM_CHANNEL_{name.upper()}": str(folder) for name, (folder, _) in channels.items()},
    }
