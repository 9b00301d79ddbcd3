"""Makes the calls that botocore's models describe, and prints each one's name and status.

`operations SERVICE...` takes every operation of those services, and `credentials` every operation that returns keys.
Each request says in a header which it is.
"""

import sys

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

session = botocore.session.get_session()
config = Config(
    retries={"total_max_attempts": 1}, parameter_validation=False, inject_host_prefix=False
)
GIVEN = {"Bucket": "ours", "CopySource": "other/key", "AccountId": "123456789012"}


def sample(shape, depth=0):
    if shape.type_name == "structure":
        names = [] if depth > 4 else shape.required_members
        return {name: GIVEN.get(name) or sample(shape.members[name], depth + 1) for name in names}
    if shape.type_name == "list":
        return [sample(shape.member, depth + 1)]
    by_type = {"map": {}, "string": "abc", "blob": b"abc", "boolean": True, "timestamp": 0}
    return by_type.get(shape.type_name, 1)


def returns_keys(shape, depth=0):
    if shape is None or depth > 4:
        return False
    if shape.type_name == "list":
        return returns_keys(shape.member, depth + 1)
    members = shape.members if shape.type_name == "structure" else {}
    return any(
        name.lower() == "secretaccesskey" or returns_keys(it, depth + 1)
        for name, it in members.items()
    )


def call(service, wanted):
    model = session.get_service_model(service)
    operations = [it for it in map(model.operation_model, model.operation_names) if wanted(it)]
    if not operations:
        return
    client = session.create_client(service, config=config)

    def name_it(request, operation_name, **_):
        request.headers["x-is"] = operation_name

    client.meta.events.register("request-created", name_it)
    for operation in operations:
        try:
            client._make_api_call(
                operation.name, sample(operation.input_shape) if operation.input_shape else {}
            )
            status = 200
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        except BotoCoreError:
            status = "unsent"
        print(service, operation.name, status)


if sys.argv[1] == "credentials":
    for name in session.get_available_services():
        call(name, lambda it: returns_keys(it.output_shape))
else:
    for name in sys.argv[2:]:
        call(name, lambda _: True)
