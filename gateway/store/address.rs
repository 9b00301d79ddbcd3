//! Reads a PostgreSQL URL as libpq would: its hosts and its TLS settings, with a safe default.

use std::net::IpAddr;

use percent_encoding::percent_decode_str;

use url::Url;

const MODE: [&str; 2] = ["sslmode", "ssl-mode"];
const ROOT: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];

/// One URL for each host of `postgres://user@a:5432,b:5433/name` or `?host=a,b&port=5432,5433`.
pub fn each_host(url: &str) -> Option<Vec<Url>> {
    let (scheme, rest) = url.trim().split_once("://")?;
    if !["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase()) {
        return None;
    }
    let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (user, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let urls = hosts.split(',').map(|host| format!("{scheme}://{user}{host}{rest}").parse().ok());
    let urls: Option<Vec<Url>> = urls.collect();
    Some(urls?.iter().flat_map(each_host_parameter).collect())
}

fn each_host_parameter(url: &Url) -> Vec<Url> {
    let is_list = |name: &str| ["host", "hostaddr", "port"].contains(&name);
    let lengths = url.query_pairs().filter(|(name, _)| is_list(name));
    let count = lengths.map(|(_, list)| list.split(',').count()).max().unwrap_or(1);
    let nth = |position| {
        let mut one = url.clone();
        one.set_query(None);
        // Only a server that takes writes will do, whatever the URL would settle for.
        for (name, value) in url.query_pairs().filter(|(name, _)| name != "target_session_attrs") {
            let entry = value.split(',').nth(position).filter(|_| is_list(&name));
            one.query_pairs_mut().append_pair(&name, entry.unwrap_or(&value));
        }
        one
    };
    (0..count).map(nth).collect()
}

/// Tells one store's place from another's, whatever the password. It is safe as a file's name.
pub fn fingerprint(hosts: &[Url]) -> String {
    const PLACE: [&str; 5] = ["host", "hostaddr", "port", "dbname", "options"];
    let mut hash = blake3::Hasher::new();
    for url in hosts {
        let parameters = url.query_pairs().filter(|(name, _)| PLACE.contains(&&**name));
        let place = (url.host_str(), url.port(), url.path(), Vec::from_iter(parameters));
        hash.update(serde_json::json!(place).to_string().as_bytes());
    }
    format!("{:.16}", hash.finalize().to_hex().as_str())
}

/// Trusts the system's roots if the URL verifies the server and names none of its own.
pub fn with_system_roots(mut url: Url) -> Url {
    let verifies =
        url.query_pairs().any(|(name, mode)| name == "sslmode" && mode.starts_with("verify"));
    if verifies
        && !url.query_pairs().any(|(name, _)| ROOT.contains(&&*name))
        && let Some(roots) = openssl_probe::probe().cert_file
    {
        url.query_pairs_mut().append_pair("sslrootcert", &roots.to_string_lossy());
    }
    url
}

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
        Some("verify-ca") if root.is_none() => {
            return Err("`sslmode=verify-ca` needs `sslrootcert`, or any certificate would do");
        }
        Some(mode) => mode,
        None if root.is_none() && hosts.iter().all(|host| is_local(host)) => "prefer",
        None => "verify-full",
    };
    let is_replaced = |name: &str| MODE.contains(&name) || ROOT.contains(&name);
    let others = url.query_pairs().into_owned().filter(|(name, _)| !is_replaced(name));
    let root = root.filter(|_| !is_system_root).map(|root| ("sslrootcert".to_owned(), root));
    let others = Vec::from_iter(others.chain(root));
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
        assert!(query("db.test/a?sslmode=verify-ca", &[]).is_err());
    }

    #[test]
    fn each_host_gets_a_url_of_its_own() {
        for (url, expected) in [
            ("u:p,q@a:1,[::1]:2/d", ["u:p,q@a:1/d", "u:p,q@[::1]:2/d"]),
            ("a,b/d?target_session_attrs=read-write", ["a/d", "b/d"]),
            ("/d?host=a,b&port=1,2", ["/d?host=a&port=1", "/d?host=b&port=2"]),
            ("/d?host=a,b&port=1", ["/d?host=a&port=1", "/d?host=b&port=1"]),
        ] {
            let hosts = each_host(&format!("postgres://{url}")).unwrap();
            let hosts = Vec::from_iter(hosts.iter().map(Url::as_str));
            assert_eq!(hosts, expected.map(|one| format!("postgres://{one}")));
        }
        assert!(each_host("mysql://a/d").is_none());
    }
}
