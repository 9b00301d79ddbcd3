//! Gives a PostgreSQL URL the TLS settings that libpq would read in it, and a safe default.

use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use url::Url;

const MODE: [&str; 2] = ["sslmode", "ssl-mode"];
const ROOT: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];

/// `variable` reads the environment, which stands in for what the URL leaves out.
pub fn with_tls_mode(
    mut url: Url,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Url, &'static str> {
    let parameter = |names: &[&str], fallback| {
        let named = url.query_pairs().filter(|(name, _)| names.contains(&&**name));
        named.last().map(|(_, value)| value.into_owned()).or_else(|| variable(fallback))
    };
    // The driver would ignore it.
    if parameter(&["channel_binding"], "PGCHANNELBINDING").as_deref() == Some("require") {
        return Err("`channel_binding=require` is not supported");
    }
    let root = parameter(&ROOT, "PGSSLROOTCERT");
    let is_system_root = root.as_deref() == Some("system");
    let in_url = url.host_str().map(|host| percent_decode_str(host).decode_utf8_lossy().into());
    let named = url.query_pairs().filter(|(name, _)| name == "host").map(|(_, host)| host.into());
    let mut hosts: Vec<String> = named.chain(in_url).collect();
    if hosts.is_empty() {
        hosts.extend(variable("PGHOST"));
    }
    hosts.extend(parameter(&["hostaddr"], "PGHOSTADDR"));
    let mode = parameter(&MODE, "PGSSLMODE").map(|mode| mode.to_ascii_lowercase());
    let mode = match mode.as_deref() {
        None | Some("verify-full") if is_system_root => "verify-full",
        _ if is_system_root => return Err("`sslrootcert=system` needs `sslmode=verify-full`"),
        Some("require") if root.is_some() => "verify-ca",
        Some(mode) => mode,
        None if root.is_none() && hosts.iter().all(|host| is_local(host)) => "prefer",
        None => "verify-full",
    };
    let is_replaced = |name: &str| MODE.contains(&name) || (is_system_root && ROOT.contains(&name));
    let others = url.query_pairs().into_owned().filter(|(name, _)| !is_replaced(name));
    let others = Vec::from_iter(others);
    url.query_pairs_mut().clear().extend_pairs(others).append_pair("sslmode", mode);
    Ok(url)
}

fn is_local(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.starts_with('/')
        || host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(url: &str, variables: &[(&str, &str)]) -> Result<String, &'static str> {
        let variable =
            |name: &str| variables.iter().find(|set| set.0 == name).map(|set| set.1.to_owned());
        let url = with_tls_mode(format!("postgres://{url}").parse().unwrap(), variable)?;
        Ok(url.query().unwrap().to_owned())
    }

    #[test]
    fn a_server_elsewhere_is_verified_unless_the_url_says_otherwise() {
        for (url, expected) in [
            ("db.test/a", "sslmode=verify-full"),
            ("10.0.0.1/a", "sslmode=verify-full"),
            ("localhost/a?host=db.test", "host=db.test&sslmode=verify-full"),
            ("localhost/a?hostaddr=10.0.0.1", "hostaddr=10.0.0.1&sslmode=verify-full"),
            ("localhost/a?sslrootcert=ca", "sslrootcert=ca&sslmode=verify-full"),
            ("db.test/a?sslrootcert=system", "sslmode=verify-full"),
            ("db.test/a?sslmode=require&sslrootcert=ca", "sslrootcert=ca&sslmode=verify-ca"),
            ("db.test/a?sslmode=require", "sslmode=require"),
            ("db.test/a?ssl-mode=DISABLE", "sslmode=disable"),
            ("127.0.0.2/a", "sslmode=prefer"),
            ("[::1]/a", "sslmode=prefer"),
            ("%2Frun%2Fpostgresql/a", "sslmode=prefer"),
        ] {
            assert_eq!(query(url, &[]).unwrap(), expected, "{url}");
        }
        assert_eq!(query("/a", &[("PGHOST", "db.test")]).unwrap(), "sslmode=verify-full");
        assert_eq!(query("db.test/a", &[("PGSSLMODE", "disable")]).unwrap(), "sslmode=disable");
    }

    #[test]
    fn what_cannot_be_honoured_is_refused() {
        assert!(query("db.test/a?channel_binding=require", &[]).is_err());
        assert!(query("db.test/a?sslrootcert=system&sslmode=require", &[]).is_err());
    }
}
