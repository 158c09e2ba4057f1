//! What many predictions come to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Prediction;
use crate::FinishReason;

/// The standard normal's quantile for an interval of 95%.
const Z: f64 = 1.959_963_984_540_054;
/// Keys that are more varied than this are data, and not the names of fields.
const MOST_FIELDS: usize = 64;

/// How many of an [`AccuracyTest`](crate::AccuracyTest)'s answers were right. A figure that a resumed run's checkpoint lacks is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// How many rows were asked.
    pub rows: usize,
    /// The share of them that were answered exactly, apart from spaces at the ends.
    pub exact_match: f64,
    /// Wilson's 95% interval for that share, on more rows like these.
    pub interval: Option<[f64; 2]>,
    /// The share of the answers that ended with a stop token.
    pub stopped: Option<f64>,
    /// Further figures, if the answers are labels.
    #[serde(flatten)]
    pub labels: Option<LabelAccuracy>,
    /// Further figures, if the answers are JSON.
    #[serde(flatten)]
    pub json: Option<JsonAccuracy>,
}

/// What [`Accuracy`] adds for labels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LabelAccuracy {
    /// The share that always giving the commonest label would get right.
    pub majority_baseline: f64,
    /// For each label that some row has, the share of those rows answered with it.
    pub recall: BTreeMap<String, f64>,
    /// How many answers were no label at all.
    pub invalid_answers: usize,
    /// The mean F1 score of the labels that some row has.
    pub macro_f1: Option<f64>,
    /// For each of those labels, how many of its rows got each label, or [`NO_LABEL`](Self::NO_LABEL). Zeros are left out.
    #[serde(default)]
    pub confusion: BTreeMap<String, BTreeMap<String, usize>>,
}

impl LabelAccuracy {
    /// What the confusion table calls an answer that is no label.
    pub const NO_LABEL: &str = "(no label)";
}

/// What [`Accuracy`] adds if every expected answer is a JSON object or array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JsonAccuracy {
    /// The share of the answers that are such JSON too.
    pub valid_json: f64,
    /// For each field, the share of the rows that have it whose answer has the same value. A field within another is `outer.inner`.
    pub field_accuracy: BTreeMap<String, f64>,
}

/// How often something held, and how often it could have.
#[derive(Clone, Copy, Default)]
struct Share {
    hits: usize,
    tries: usize,
}

impl Share {
    fn add(&mut self, is_hit: bool) {
        self.hits += usize::from(is_hit);
        self.tries += 1;
    }

    fn value(self) -> f64 {
        self.hits as f64 / self.tries as f64
    }

    fn wilson_interval(self) -> [f64; 2] {
        let (hits, tries) = (self.hits as f64, self.tries as f64);
        let spread = Z * (hits * (tries - hits) / tries + Z * Z / 4.0).sqrt();
        [-spread, spread].map(|offset| ((hits + Z * Z / 2.0 + offset) / (tries + Z * Z)).clamp(0.0, 1.0))
    }
}

/// Counts predictions, one at a time.
#[derive(Default)]
pub(super) struct Tally<'a> {
    /// Every valid answer, sorted. It is empty if the answers are not labels.
    labels: &'a [String],
    correct: Share,
    stopped: Share,
    confusion: BTreeMap<String, BTreeMap<String, usize>>,
    /// It counts only the rows that expect JSON.
    valid_json: Share,
    fields: BTreeMap<String, Share>,
}

fn object_or_array(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().filter(|value: &Value| value.is_object() || value.is_array())
}

/// Equality in which `2` and `2.0` are one number.
fn is_same_value(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) if one.is_f64() || other.is_f64() => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| is_same_value(one, other))
        }
        _ => one == other,
    }
}

impl<'a> Tally<'a> {
    pub fn new(labels: &'a [String]) -> Self {
        Self { labels, ..Self::default() }
    }

    pub fn add(&mut self, answer: &Prediction) {
        let has_stopped = answer.finish_reason == FinishReason::Stop;
        self.correct.add(answer.correct);
        self.stopped.add(has_stopped);
        if !self.labels.is_empty() {
            let is_whole = has_stopped || answer.full_prediction.is_some();
            let is_label = is_whole && self.labels.binary_search(&answer.prediction).is_ok();
            let given = if is_label { &answer.prediction } else { LabelAccuracy::NO_LABEL };
            *self.confusion.entry(answer.expected.clone()).or_default().entry(given.into()).or_default() += 1;
        }
        if let Some(expected) = object_or_array(&answer.expected) {
            let given = object_or_array(&answer.prediction);
            self.valid_json.add(given.is_some());
            if let Value::Object(fields) = &expected {
                self.add_fields("", fields, given.as_ref());
            }
        }
    }

    fn add_fields(&mut self, prefix: &str, expected: &Map<String, Value>, given: Option<&Value>) {
        for (key, value) in expected {
            let name = format!("{prefix}{key}");
            let given = given.and_then(|given| given.get(key));
            match value {
                Value::Object(inner) if !inner.is_empty() => self.add_fields(&format!("{name}."), inner, given),
                _ if self.fields.len() > MOST_FIELDS => {}
                _ => self.fields.entry(name).or_default().add(given.is_some_and(|given| is_same_value(value, given))),
            }
        }
    }

    pub fn accuracy(self) -> Accuracy {
        let rows = self.correct.tries;
        let named_fields = self.fields.iter().filter(|_| self.fields.len() <= MOST_FIELDS);
        let field_accuracy = named_fields.map(|(name, share)| (name.clone(), share.value())).collect();
        Accuracy {
            rows,
            exact_match: self.correct.value(),
            interval: Some(self.correct.wilson_interval()),
            stopped: Some(self.stopped.value()),
            labels: (!self.labels.is_empty()).then(|| label_accuracy(self.confusion, rows)),
            json: (self.valid_json.tries == rows)
                .then(|| JsonAccuracy { valid_json: self.valid_json.value(), field_accuracy }),
        }
    }
}

fn label_accuracy(confusion: BTreeMap<String, BTreeMap<String, usize>>, rows: usize) -> LabelAccuracy {
    let times_given = |label: &str| confusion.values().filter_map(|given| given.get(label)).sum::<usize>();
    let mut recall = BTreeMap::new();
    let mut f1_sum = 0.0;
    let mut rows_of_commonest = 0;
    for (label, given) in &confusion {
        let right = given.get(label).copied().unwrap_or(0) as f64;
        let own_rows: usize = given.values().sum();
        recall.insert(label.clone(), right / own_rows as f64);
        f1_sum += 2.0 * right / (own_rows + times_given(label)) as f64;
        rows_of_commonest = rows_of_commonest.max(own_rows);
    }
    LabelAccuracy {
        majority_baseline: rows_of_commonest as f64 / rows as f64,
        recall,
        invalid_answers: times_given(LabelAccuracy::NO_LABEL),
        macro_f1: Some(f1_sum / confusion.len() as f64),
        confusion,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn accuracy_of(labels: &[String], answers: &[[String; 2]]) -> Value {
        let mut tally = Tally::new(labels);
        for [expected, prediction] in answers.iter().cloned() {
            let correct = expected == prediction;
            tally.add(&Prediction {
                row: 1,
                prompt: String::new(),
                expected,
                prediction,
                full_prediction: None,
                finish_reason: FinishReason::Stop,
                correct,
            });
        }
        json!(tally.accuracy())
    }

    #[test]
    fn the_figures_for_labels_are_those_of_scikit_learn_and_scipy() {
        let cases: Vec<Value> =
            serde_json::from_value(tightfit_testkit::read_json(tightfit_testkit::fixture("label-metrics.json")))
                .unwrap();
        for case in cases {
            let labels: Vec<String> = serde_json::from_value(case["labels"].clone()).unwrap();
            let ours = accuracy_of(&labels, &serde_json::from_value::<Vec<_>>(case["answers"].clone()).unwrap());
            assert_eq!(ours["confusion"], case["confusion"]);
            for pointer in ["/exact_match", "/macro_f1", "/interval/0", "/interval/1", "/recall/b"] {
                let [ours, theirs] = [&ours, &case].map(|figures| figures.pointer(pointer).unwrap().as_f64().unwrap());
                assert!((ours - theirs).abs() < 1e-12, "{pointer}: {ours} against {theirs}");
            }
        }
    }

    #[test]
    fn a_field_counts_only_in_the_rows_that_have_it() {
        let answers = [
            [r#"{"n": 2, "to": {"city": "Oslo"}}"#, r#"{"to": {"city": "Oslo"}, "n": 2.0}"#],
            [r#"{"n": 3, "gift": null}"#, r#"{"n": "3"}"#],
            [r#"{"n": 4, "to": {"city": "Rome"}}"#, r#"{"n": 4"#],
            [r#"{"n": 5}"#, r#"{"n": 5}"#],
        ];
        let accuracy = accuracy_of(&[], &answers.map(|pair| pair.map(String::from)));
        assert_eq!((&accuracy["exact_match"], &accuracy["valid_json"]), (&json!(0.25), &json!(0.75)));
        assert_eq!(accuracy["field_accuracy"], json!({"n": 0.5, "to.city": 0.5, "gift": 0.0}));
    }
}
