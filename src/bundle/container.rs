//! What Cardinal and a team's own image know of each other.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{a2a::card::Skill, api::ShortString};

/// Cardinal's, in a pod that it shares with an image, which may want any of the usual ones. The next is for control.
pub const FRONT_PORT: u16 = 18080;
/// Where the image finds its model, on loopback.
pub const MODEL_PROXY_PORT: u16 = FRONT_PORT + 2;
/// The name of Cardinal's container, in every pod.
pub const FRONT_CONTAINER: &str = "agent";
/// The name of the image's container.
pub const IMAGE_CONTAINER: &str = "image";
/// It answers once the tasks have ended, so that the kubelet stops the image no sooner.
pub const DRAINED_PATH: &str = "/drained";
/// Whose spend a call is if no task can be found for it.
pub const UNATTRIBUTED: &str = "unattributed";

const SKILLS_MAX: usize = 64;
const SKILLS_BYTES_MAX: usize = 32 << 10;
const LIST_ITEMS_MAX: usize = 32;

/// In a bundle, it makes each turn a message to the image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerSettings {
    pub concurrent_tasks: Option<u64>,
    pub allowed_fields: Vec<ShortString>,
    /// As a pod last reported it.
    pub card: Option<ImageCard>,
}

/// What the agent's card takes from the image's own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Value", rename_all = "camelCase")]
pub struct ImageCard {
    pub skills: Vec<Skill>,
    pub default_input_modes: Vec<String>,
    pub default_output_modes: Vec<String>,
}

/// It is bounded wherever it comes from, and a field of an odd shape costs only itself.
impl From<Value> for ImageCard {
    fn from(card: Value) -> Self {
        let mut bytes = 0;
        let mut skills: Vec<Skill> = Vec::new();
        for skill in card["skills"].as_array().into_iter().flatten().filter_map(skill) {
            bytes += serde_json::json!(skill).to_string().len();
            if skills.len() == SKILLS_MAX || bytes > SKILLS_BYTES_MAX {
                break;
            }
            if skills.iter().all(|known| known.id != skill.id) {
                skills.push(skill);
            }
        }
        Self {
            skills,
            default_input_modes: texts(&card["defaultInputModes"], 100),
            default_output_modes: texts(&card["defaultOutputModes"], 100),
        }
    }
}

/// A2A requires an id, a name, a description and a tag.
fn skill(skill: &Value) -> Option<Skill> {
    let id = text(&skill["id"], 256).or_else(|| text(&skill["name"], 256))?;
    let name = text(&skill["name"], 256).unwrap_or_else(|| id.clone());
    let mut tags = texts(&skill["tags"], 100);
    if tags.is_empty() {
        tags.extend(text(&id.as_str().into(), 100));
    }
    Some(Skill {
        description: text(&skill["description"], 4096).unwrap_or_else(|| name.clone()),
        examples: texts(&skill["examples"], 512),
        id,
        name,
        tags,
    })
}

fn text(value: &Value, chars_max: usize) -> Option<String> {
    let text = value.as_str().filter(|text| !text.is_empty())?;
    Some(text.chars().take(chars_max).collect())
}

fn texts(list: &Value, chars_max: usize) -> Vec<String> {
    let items = list.as_array().into_iter().flatten();
    items
        .filter_map(|item| text(item, chars_max))
        .take(LIST_ITEMS_MAX)
        .collect()
}

#[test]
fn a_card_is_bounded_and_reads_back_as_it_was_written() {
    use serde_json::json;

    let long = json!({"id": "x".repeat(999), "description": "é".repeat(9999), "tags": 7});
    let many = (0..500).map(|number| json!({"name": format!("skill {number}"), "tags": ["a", 1, ""]}));
    let skills: Value = [long.clone(), long, json!(null)]
        .into_iter()
        .chain(many)
        .collect();
    let card = ImageCard::from(json!({"skills": skills, "defaultInputModes": ["text/plain", 3]}));
    assert_eq!(card.skills.len(), SKILLS_MAX);
    assert_eq!(
        (&*card.skills[1].id, &card.skills[1].tags[..]),
        ("skill 0", &["a".to_owned()][..])
    );
    assert_eq!(card.default_input_modes, ["text/plain"]);
    assert_eq!(ImageCard::from(json!(card)), card);
}
