//! RemoteMCPServers, MCPServers, and each kind of reference to a tool.

use serde_json::{Value, json};

use super::{
    Inventory, Source, Weight,
    container::{self, MCP_SERVER_PORT},
    deployment, resource, section, text,
};
use crate::api::Duration;

const KAGENTS_TOOLS: &str = "kagent-tool-server";

pub(super) fn server_spec(source: &mut Source, inventory: &Inventory) -> Value {
    // The transport is found out by trying.
    source.take("spec.protocol");
    // kagent's Python runtime waits for the longer of the two.
    let timeouts = ["spec.timeout", "spec.sseReadTimeout"].map(|field| source.take(field));
    let length = |written: &Value| {
        serde_json::from_value::<Duration>(written.clone()).map_or(std::time::Duration::MAX, |it| it.0)
    };
    let timeout = timeouts
        .into_iter()
        .filter(|written| !written.is_null())
        .max_by_key(length);
    json!({
        "url": source.take("spec.url"),
        "headers": headers(source, "spec.headersFrom", inventory),
        "caSecretRef": authorities(source),
        "timeout": timeout.map(duration),
    })
}

pub(super) fn hosted_spec(source: &mut Source) -> Value {
    let container = container::of_server(source);
    let replicas = format!("{}.replicas", container::OF_SERVER);
    if source.peek(&replicas).as_u64() > Some(1) {
        source.lose(&replicas, "there will be one, as a session lives in one process");
    }
    let mut pod = deployment::spec(source, container::OF_SERVER, "");
    if let annotations @ Value::Object(_) =
        source.take(&format!("{}.serviceAccount.annotations", container::OF_SERVER))
    {
        pod["serviceAccountAnnotations"] = annotations;
        source.remark(
            Weight::Note,
            container::OF_SERVER,
            "the ServiceAccount's name now begins with tools-, which a cloud's role must trust",
        );
    }
    json!({"container": container, "deployment": pod, "timeout": duration(source.take("spec.timeout"))})
}

/// An MCPServer and a RemoteMCPServer may have one name.
pub(super) fn hosted_name(namespace: &str, name: &str, inventory: &Inventory) -> String {
    inventory
        .find("RemoteMCPServer", namespace, name)
        .map_or(name.into(), |_| format!("mcpserver-{name}"))
}

/// Go writes durations with fractions too.
fn duration(written: Value) -> Value {
    serde_json::from_value::<Duration>(written.clone()).map_or(written, |duration| json!(duration))
}

pub(super) fn authorities(source: &mut Source) -> Value {
    if source.take("spec.tls.disableVerify") == true {
        source.lose(
            "spec.tls.disableVerify",
            "certificates are always checked; set caSecretRef",
        );
    }
    let authorities = section(
        json!({"name": source.take("spec.tls.caCertSecretRef"), "key": source.take("spec.tls.caCertSecretKey")}),
    );
    if !authorities.is_null() && source.take("spec.tls.disableSystemCAs") != true {
        source.remark(
            Weight::Note,
            "spec.tls",
            "these authorities replace the public ones, and are not added to them",
        );
    }
    authorities
}

fn headers(source: &mut Source, list: &str, inventory: &Inventory) -> Value {
    let mut headers = Vec::new();
    for field in source.items(list) {
        let header = source.take(&field);
        let name = &header["name"];
        let from = &header["valueFrom"];
        let in_config_map = || {
            inventory.find("ConfigMap", &source.namespace, text(&from["name"]))?["data"]
                .get(text(&from["key"]))
        };
        match (text(&from["type"]), in_config_map()) {
            ("", _) => headers.push(json!({"name": name, "value": text(&header["value"])})),
            ("Secret", _) => {
                headers.push(json!({"name": name, "secretRef": {"name": from["name"], "key": from["key"]}}))
            }
            (_, Some(value)) => {
                headers.push(json!({"name": name, "value": text(value).trim()}));
                source.remark(
                    Weight::Note,
                    &field,
                    "the ConfigMap's value is copied, and no longer follows it",
                );
            }
            _ => source.lose(
                &field,
                format!("its value is in ConfigMap {}; import that with it", from["name"]),
            ),
        }
    }
    section(headers.into())
}

/// `account` is the ServiceAccount that the imported agent runs as.
pub(super) fn reference(
    source: &mut Source,
    field: &str,
    account: &str,
    inventory: &mut Inventory,
) -> Option<Value> {
    source.take(&format!("{field}.type"));
    let side = if source.peek(&format!("{field}.agent")).is_object() {
        "agent"
    } else {
        "mcpServer"
    };
    let [name, namespace, kind, _] = ["name", "namespace", "kind", "apiGroup"]
        .map(|part| source.take_text(&format!("{field}.{side}.{part}")));
    let name = name.unwrap_or_default();
    let namespace = namespace.unwrap_or(source.namespace.clone());
    let own_headers = format!("{field}.headersFrom");
    let kind = kind.unwrap_or(if side == "agent" { "Agent" } else { "MCPServer" }.into());
    if namespace != source.namespace {
        check_is_shared(
            source,
            field,
            inventory.find(&kind, &namespace, &name),
            &format!("{kind} {namespace}/{name}"),
        );
    }
    if side == "mcpServer" {
        let [tools, approvals] =
            ["toolNames", "requireApproval"].map(|part| source.take(&format!("{field}.mcpServer.{part}")));
        let name = server_name(source, field, &kind, &namespace, &name, inventory)?;
        let headers = headers(source, &own_headers, inventory);
        return Some(
            json!({"server": {"name": name, "toolNames": tools, "requireApproval": approvals, "headers": headers}}),
        );
    }

    if kind != "Agent" {
        source.remark(
            Weight::Loss,
            field,
            format!("a {kind} is not imported, so this would name an Agent; give it a url"),
        );
    }
    let theirs = format!("{namespace}__NS__{name}").replace('-', "_");
    source.remark(
        Weight::Note,
        field,
        format!("the tool is now called {name}, and not {theirs}"),
    );
    let child = inventory.find("Agent", &namespace, &name);
    if child.is_none() {
        source.remark(
            Weight::Note,
            field,
            format!("Agent {namespace}/{name} is not among the files; import it too, or give it a url"),
        );
    }
    if namespace == source.namespace {
        return Some(json!({"agent": {"name": name}}));
    }
    let callers = inventory
        .callers
        .entry((namespace.clone(), name.clone()))
        .or_default();
    let caller = json!({"namespace": source.namespace, "name": account});
    callers.extend((!callers.contains(&caller)).then_some(caller));
    Some(json!({"agent": {"name": name, "namespace": namespace}}))
}

fn host(service: &str, namespace: &str) -> String {
    if namespace.is_empty() {
        service.into()
    } else {
        format!("{service}.{namespace}")
    }
}

/// Importing a reference to another namespace gives access to an Agent, or copies a server's headers. That
/// must not happen for one that kagent refuses.
fn check_is_shared(source: &mut Source, field: &str, target: Option<&Value>, title: &str) {
    let (weight, why) = match target.map(|target| text(&target["spec"]["allowedNamespaces"]["from"])) {
        _ if source.namespace.is_empty() => (Weight::Fault, "may be in another namespace; pass -n"),
        None => return,
        Some("All") => (
            Weight::Note,
            "is open to all namespaces, so this Agent is given the use of it",
        ),
        Some("Selector") => (
            Weight::Loss,
            "is open to some namespaces, and this Agent would get the use of it unchecked",
        ),
        Some(_) => (
            Weight::Fault,
            "is not open to other namespaces, so kagent refuses this reference too",
        ),
    };
    source.remark(weight, field, format!("{title} {why}"));
}

/// The ToolServer that stands for what the reference names, which is made if there is none.
fn server_name(
    source: &mut Source,
    field: &str,
    kind: &str,
    namespace: &str,
    name: &str,
    inventory: &mut Inventory,
) -> Option<String> {
    let is_local = namespace == source.namespace;
    let found = inventory.find(kind, namespace, name);
    let spec = match (kind, found) {
        ("RemoteMCPServer", Some(_)) if is_local => return Some(name.into()),
        ("RemoteMCPServer", None) if is_local || name == KAGENTS_TOOLS => {
            let url = if name == KAGENTS_TOOLS {
                "http://kagent-tools.kagent:8084/mcp, where kagent's chart serves it"
            } else {
                "of that server"
            };
            source.remark(Weight::Note, field, format!("RemoteMCPServer {name} is not among the files; import it too, or add a ToolServer {name} with the url {url}"));
            return Some(name.into());
        }
        ("RemoteMCPServer", Some(remote)) => {
            let spec = server_spec(&mut Source::of(remote, namespace), inventory);
            if spec.to_string().contains("ecretRef\":{") {
                let why = format!(
                    "the server is copied from namespace {namespace}, and its Secrets must be copied too"
                );
                source.remark(Weight::Loss, field, why);
            }
            spec
        }
        ("MCPServer", Some(_)) if is_local => return Some(hosted_name(namespace, name, inventory)),
        ("MCPServer", None) => {
            let why = format!(
                "MCPServer {namespace}/{name} is not among the files, so it stays with kagent, and its port is taken to be {MCP_SERVER_PORT}"
            );
            source.remark(Weight::Loss, field, why);
            json!({"url": format!("http://{}:{MCP_SERVER_PORT}/mcp", host(name, namespace))})
        }
        ("Service", Some(service)) if let Some(url) = service_url(service, namespace) => {
            // As long as kagent waits.
            json!({"url": url, "timeout": "30m"})
        }
        _ => {
            source.lose(
                field,
                format!("the URL of {kind} {namespace}/{name} is unknown; import that object with it"),
            );
            return None;
        }
    };
    let stem = if kind == "RemoteMCPServer" {
        "remote".into()
    } else {
        kind.to_lowercase()
    };
    let name = if is_local {
        format!("{stem}-{name}")
    } else {
        format!("{stem}-{namespace}-{name}")
    };
    let server = resource(
        "ToolServer",
        json!({"name": name, "namespace": Some(&source.namespace).filter(|it| !it.is_empty())}),
        spec,
    );
    inventory
        .extra_servers
        .insert((source.namespace.clone(), name.clone()), server);
    Some(name)
}

fn service_url(service: &Value, namespace: &str) -> Option<String> {
    let annotation =
        |name: &str| service["metadata"]["annotations"][format!("kagent.dev/mcp-service-{name}")].as_str();
    let listed = || {
        let ports = service["spec"]["ports"].as_array()?;
        let port = ports
            .iter()
            .find(|port| ports.len() == 1 || text(&port["appProtocol"]).eq_ignore_ascii_case("mcp"))?;
        Some(port["port"].as_u64()?.to_string())
    };
    let port = annotation("port").map(String::from).or_else(listed)?;
    let path = annotation("path").unwrap_or("/mcp");
    Some(format!(
        "http://{}:{port}{path}",
        host(text(&service["metadata"]["name"]), namespace)
    ))
}
