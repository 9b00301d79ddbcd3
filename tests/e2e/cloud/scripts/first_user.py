"""Makes moto's one user, and prints its keys."""

import json
import sys

import boto3

keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
iam = boto3.client("iam", endpoint_url=sys.argv[1], region_name="us-east-1", **keys)
allow_all = {
    "Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}],
}
iam.create_user(UserName="gateway")
iam.put_user_policy(UserName="gateway", PolicyName="all", PolicyDocument=json.dumps(allow_all))
key = iam.create_access_key(UserName="gateway")["AccessKey"]
print(key["AccessKeyId"], key["SecretAccessKey"])
