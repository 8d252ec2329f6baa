//! The fields that are known to cost only what their tokens do. Any other is refused, as servers add fields that raise
//! the output limit, choose another model or run a tool.

use super::{
    Result, Unmeterable,
    endpoint::{Format, Purpose},
    out_of_sight, stored,
};

/// Names are folded, and have a space between them.
pub(super) fn top_level(format: Format, purpose: Purpose) -> &'static str {
    match (format, purpose) {
        (Format::Chat, Purpose::Generate) => {
            "model messages stream streamoptions maxtokens maxcompletiontokens n temperature topp tools toolchoice \
             paralleltoolcalls functions functioncall responseformat stop seed user safetyidentifier metadata store \
             frequencypenalty presencepenalty logitbias logprobs toplogprobs modalities reasoningeffort verbosity \
             servicetier promptcachekey promptcacheretention promptcacheoptions topk minp repetitionpenalty \
             repeatpenalty randomseed reasoning thinking enablethinking chattemplatekwargs structuredoutputs usage"
        }
        (Format::Chat, Purpose::Embed) => "model input dimensions encodingformat user inputtype",
        (Format::Chat, Purpose::Count) => "model messages tools prompt chattemplatekwargs",
        (Format::Responses, Purpose::Count) => {
            "model input instructions tools toolchoice paralleltoolcalls reasoning text truncation personality"
        }
        (Format::Responses, _) => {
            "model input instructions stream streamoptions maxoutputtokens temperature topp tools toolchoice \
             paralleltoolcalls maxtoolcalls reasoning text truncation include toplogprobs user safetyidentifier \
             metadata clientmetadata store servicetier promptcachekey promptcacheretention promptcacheoptions"
        }
        (Format::Messages, Purpose::Count) => {
            "model messages system tools toolchoice thinking outputconfig cachecontrol contextmanagement anthropicversion"
        }
        (Format::Messages, _) => {
            "model messages system stream maxtokens temperature topp topk tools toolchoice thinking stopsequences \
             outputconfig outputformat cachecontrol contextmanagement metadata servicetier speed inferencegeo \
             anthropicversion anthropicbeta"
        }
        (Format::Gemini, Purpose::Generate) => {
            "model contents systeminstruction generationconfig tools toolconfig safetysettings labels servicetier store"
        }
        (Format::Gemini, Purpose::Embed) => {
            "model content requests instances parameters tasktype title outputdimensionality embedcontentconfig"
        }
        (Format::Gemini, Purpose::Count) => {
            "model contents systeminstruction generationconfig tools generatecontentrequest"
        }
        (Format::Converse, Purpose::Generate) => {
            "messages system inferenceconfig toolconfig outputconfig additionalmodelrequestfields \
             additionalmodelresponsefieldpaths requestmetadata performanceconfig servicetier"
        }
        (Format::Converse, Purpose::Embed) => {
            "inputtext dimensions normalize embeddingtypes texts inputtype truncate outputdimension"
        }
        (Format::Converse, Purpose::Count) => "input",
        (Format::Ollama, Purpose::Embed) => "model input truncate dimensions options keepalive",
        (Format::Ollama, _) => {
            "model messages prompt suffix system context raw images stream options format tools think truncate shift \
             logprobs toplogprobs keepalive"
        }
    }
}

/// What Bedrock counts of a request.
pub(super) const CONVERSE_INPUT: &str = "messages system toolconfig additionalmodelrequestfields";

/// Bedrock hands these to the model as they are.
pub(super) const MODEL_FIELDS: &str =
    "thinking topk anthropicbeta outputconfig reasoningeffort reasoningconfig inferenceconfig";

pub(super) fn has(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

/// `name` is as the caller wrote it.
pub(super) fn refuse<T>(name: &str, folded: &str) -> Result<T> {
    let name = format!("\"{name:.64}\"");
    if has(
        "previousresponseid conversation prompt cachedcontent container thread continuationtoken promptvariables",
        folded,
    ) {
        return stored(&name);
    }
    if has(
        "background models route provider fallbacks plugins websearchoptions mcpservers audio prediction bestof \
         compaction contextmanagement guardrailconfig",
        folded,
    ) {
        return out_of_sight(&name);
    }
    Err(Unmeterable(format!(
        "a shared model does not take {name}, as it is not known to be free; the platform can add it to the \
         ClusterModelConfig's spec.allowedFields"
    )))
}
