//! What a GraphQL request asks for.
