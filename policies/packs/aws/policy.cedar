// Pack aws, revision 1.
// What the gateway signs with a [credential.aws]: plain reads, and uploads to listed buckets, pass.
// What returns a credential is denied, and all else is irreversible.
// To keep it to some agents, set `group` under [pack.aws] in the config.

@id("aws")
permit (principal, action in Action::"http", resource)
when { context has aws };

// A stranger's bucket is an endpoint of AWS too, and its owner sees each key that is asked for.
@id("aws-own-buckets")
@approval("approvers")
@reason("This bucket is not among `buckets` under [pack.aws] in the config.")
forbid (principal, action in Action::"http", resource)
when { context has aws.bucket && context.effect != Effect::"irreversible" }
unless { context has aws.bucket && context.aws.bucket like "{buckets}" };

@id("aws-own-sources")
@approval("approvers")
@reason("This copies from a bucket that is not among `buckets` under [pack.aws] in the config.")
forbid (principal, action in Action::"http", resource)
when { context has aws.source_bucket && context.effect != Effect::"irreversible" }
unless { context has aws.source_bucket && context.aws.source_bucket like "{buckets}" };

// A call that names no account acts on the credential's own.
@id("aws-own-accounts")
@approval("approvers")
@reason("This names an account that is not among `accounts` under [pack.aws] in the config.")
forbid (principal, action in Action::"http", resource)
when { context has aws.account && context.effect != Effect::"irreversible" }
unless { context has aws.account && context.aws.account like "{accounts}" };

@id("aws-no-sign-in")
@reason("This would give the agent a credential, with which it could go around the gateway.")
forbid (principal, action in Action::"http", resource)
when {
  context has aws && [
    "sts", "sso", "oidc", "signin", "cognito-identity", "eks-auth", "rolesanywhere"
  ].contains(context.aws.service)
}
unless { context has aws && context.aws.operation == "GetCallerIdentity" };

@id("aws-no-credentials")
@reason("This would give the agent a credential, with which it could go around the gateway.")
forbid (principal, action in Action::"http", resource)
when {
  context has aws && (
    context.aws.operation like "Get*Credential" || context.aws.operation like "Get*Credentials*" ||
    context.aws.operation like "Request*Credentials" ||
    context.aws.operation like "Get*Token" || context.aws.operation like "Create*Token" ||
    context.aws.operation like "Get*Access" && !(context.aws.operation like "*PublicAccess") ||
    context.aws.operation like "Get*AccessDetails" || context.aws.operation like "Get*Password" ||
    context.aws.operation like "Assume*" || context.aws.operation like "*Presigned*" ||
    context.aws.operation like "*GetSecretValue" || context.aws.operation like "GenerateDataKey*" ||
    [
      "CreateAccessKey", "CreateBucketAccessKey", "CreateServiceSpecificCredential", "ResetServiceSpecificCredential",
      "CreateKeyPair", "DownloadDefaultKeyPair", "CreateApiKey", "CreateBuild", "GetPasswordData", "Decrypt",
      "CreateSession", "InitiateAuth", "AdminInitiateAuth", "StartSession", "GetBucketAccessKeys",
      "GetJobDetails", "GetThirdPartyJobDetails", "PollForJobs", "ExportCertificate", "ExecuteCommand",
      "GetVpnConnectionDeviceSampleConfiguration"
    ].contains(context.aws.operation)
  )
};

// Where the operation is not known, its path often says as much.
@id("aws-no-credentials-by-path")
@reason("This seems to ask for a credential, with which the agent could go around the gateway.")
forbid (principal, action in Action::"http", resource)
when { context has aws && context.aws.operation == "" && context.aws.service != "s3" }
when {
  context.path like "*credential*" || context.path like "*token*" || context.path like "*-roles" ||
  context.path like "/Assume*" || context.path like "/v2/domains/*/connections/*"
};

@id("aws-no-decrypted-parameters")
@reason("This would give the agent the secrets in Parameter Store. Leave out WithDecryption.")
forbid (principal, action in Action::"http", resource)
when { context has aws && context.aws.service == "ssm" }
when { context.args has WithDecryption && context.args.WithDecryption };
