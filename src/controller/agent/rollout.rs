//! Lets a new image reach a few agents at a time, and no more once one has failed with it.

use std::collections::{BTreeMap, BTreeSet};

use crate::controller::key::Key;

/// How an agent is doing with the new image.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Trial {
    Running,
    Failed,
}

/// An agent, as the rollout sees it.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub key: &'a Key,
    /// The image in its Deployment.
    pub deployed: Option<&'a str>,
    /// The image that its pods last served with. An agent that never served proves nothing.
    pub served: Option<&'a str>,
    pub has_replicas: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Advance,
    /// The agent keeps its image for now.
    Hold,
    /// The same, because this Agent has failed with the new one.
    Halt(Key),
}

pub(super) struct Rollout {
    image: String,
    /// `None` is all.
    at_once: Option<usize>,
    trials: BTreeMap<Key, Trial>,
    has_passed: bool,
    waiting: BTreeSet<Key>,
}

impl Rollout {
    pub fn new(image: String, at_once: Option<usize>) -> Self {
        Self {
            image,
            at_once,
            trials: BTreeMap::new(),
            has_passed: false,
            waiting: BTreeSet::new(),
        }
    }

    /// Whether the agent gets the new image now. `is_up` says that its pods run and can be read.
    pub fn decide(&mut self, agent: Candidate, is_up: bool) -> Decision {
        let Some(at_once) = self.at_once else {
            return Decision::Advance;
        };
        if agent.deployed.is_none_or(|image| image == self.image) || agent.served == Some(&self.image) {
            return Decision::Advance;
        }
        let decision = if !agent.has_replicas {
            // With no pod it cannot try the image, so it waits for another to have served with it.
            if self.has_passed {
                Decision::Advance
            } else {
                Decision::Hold
            }
        } else if agent.served.is_none() && is_up {
            // Status must first say what it serves with, or its trial would not be known as one.
            return Decision::Hold;
        } else {
            self.begin_trial(agent.key, at_once)
        };
        if decision != Decision::Advance {
            self.waiting.insert(agent.key.clone());
        }
        decision
    }

    /// Takes note of how the agent is doing. Returns the Agents that should ask again.
    pub fn record(&mut self, agent: Candidate, is_failing: bool) -> BTreeSet<Key> {
        let is_trying = agent.has_replicas && agent.deployed == Some(&self.image);
        match agent.served {
            Some(served) if is_trying && served == self.image => {
                let is_first = !std::mem::replace(&mut self.has_passed, true);
                let had_trial = self.trials.remove(agent.key).is_some();
                self.wake_if(is_first || had_trial)
            }
            Some(_) if is_trying => {
                let trial = if is_failing { Trial::Failed } else { Trial::Running };
                let before = self.trials.insert(agent.key.clone(), trial);
                self.wake_if(before != Some(trial))
            }
            _ => self.forget(agent.key),
        }
    }

    /// Returns the Agents that should ask again.
    pub fn forget(&mut self, agent: &Key) -> BTreeSet<Key> {
        let had_trial = self.trials.remove(agent).is_some();
        self.wake_if(had_trial)
    }

    fn begin_trial(&mut self, agent: &Key, at_once: usize) -> Decision {
        if self.trials.contains_key(agent) {
            return Decision::Advance;
        }
        if let Some((failed, _)) = self.trials.iter().find(|(_, trial)| **trial == Trial::Failed) {
            return Decision::Halt(failed.clone());
        }
        if self.trials.len() >= if self.has_passed { at_once } else { 1 } {
            return Decision::Hold;
        }
        self.trials.insert(agent.clone(), Trial::Running);
        Decision::Advance
    }

    fn wake_if(&mut self, has_changed: bool) -> BTreeSet<Key> {
        if has_changed {
            std::mem::take(&mut self.waiting)
        } else {
            BTreeSet::new()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Decision::*, *};

    fn keys() -> [Key; 4] {
        ["a", "b", "c", "d"].map(|name| Key {
            namespace: "team".into(),
            name: name.into(),
        })
    }

    fn agent<'a>(key: &'a Key, deployed: &'a str, served: &'a str) -> Candidate<'a> {
        Candidate {
            key,
            deployed: Some(deployed),
            served: Some(served),
            has_replicas: true,
        }
    }

    #[test]
    fn one_agent_goes_first_and_then_a_few_at_a_time() {
        let [a, b, c, d] = keys();
        let mut rollout = Rollout::new("new".into(), Some(2));
        assert_eq!(
            [&a, &b].map(|key| rollout.decide(agent(key, "old", "old"), true)),
            [Advance, Hold]
        );
        assert_eq!(rollout.record(agent(&a, "new", "new"), false), [b.clone()].into());
        assert_eq!(
            [&b, &c, &d].map(|key| rollout.decide(agent(key, "old", "old"), true)),
            [Advance, Advance, Hold]
        );
    }

    #[test]
    fn a_failure_halts_the_rest_until_its_agent_is_gone() {
        let [a, b, ..] = keys();
        let mut rollout = Rollout::new("new".into(), Some(3));
        rollout.record(agent(&a, "new", "old"), true);
        assert_eq!(rollout.decide(agent(&b, "old", "old"), true), Halt(a.clone()));
        assert_eq!(rollout.forget(&a), [b.clone()].into());
        assert_eq!(rollout.decide(agent(&b, "old", "old"), true), Advance);
    }

    #[test]
    fn an_agent_with_no_pod_neither_tries_an_image_nor_proves_one() {
        let [a, b, ..] = keys();
        let mut rollout = Rollout::new("new".into(), Some(3));
        rollout.record(
            Candidate {
                has_replicas: false,
                ..agent(&a, "new", "new")
            },
            false,
        );
        let asleep = Candidate {
            has_replicas: false,
            ..agent(&a, "old", "old")
        };
        assert_eq!(rollout.decide(asleep, false), Hold);
        assert_eq!(rollout.record(agent(&b, "new", "new"), false), [a.clone()].into());
        assert_eq!(rollout.decide(asleep, false), Advance);
    }
}
