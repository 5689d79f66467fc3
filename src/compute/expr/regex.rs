//! Writes what matches a literal regular expression, or replaces its matches.

use arrow::datatypes::DataType;
use datafusion::common::{Result, internal_datafusion_err, not_impl_datafusion_err, not_impl_err};
use datafusion::logical_expr::Operator;
use regex_automata::util::{interpolate, syntax};

use super::automaton::{NOTHING, Pattern};
use super::functions::literal_text;
use super::index_in;
use super::writer::{Expr, Value, Writer};

fn literal_of(expr: &Expr) -> Result<&str> {
    literal_text(expr)
        .ok_or_else(|| not_impl_datafusion_err!("regular expressions take only literals"))
}

impl Writer<'_> {
    /// One of `~`, `~*`, `!~` and `!~*`.
    pub(super) fn regex_match(&mut self, text: &Value, op: Operator, of: &Expr) -> Result<Value> {
        use Operator::*;
        if !text.data_type.is_string() {
            return not_impl_err!("{op} on {} is not supported", text.data_type);
        }
        let folds_case = matches!(op, RegexIMatch | RegexNotIMatch);
        let flags = if folds_case { "(?i)" } else { "" };
        let pattern = Pattern::try_new(&format!("{flags}{}", literal_of(of)?))?;
        let table = self.table(pattern.table(&[])?);
        let is_negated = matches!(op, RegexNotMatch | RegexNotIMatch);
        let code = format!("has_match({text}, {table}) != {is_negated}");
        self.apply(&DataType::Boolean, &[text], code)
    }

    /// `regexp_replace`.
    pub(super) fn regex_replace(&mut self, arguments: &[Expr], to: &DataType) -> Result<Value> {
        let [text, pattern, template, flags @ ..] = arguments else {
            return not_impl_err!("regexp_replace lacks an argument");
        };
        let (text, pattern) = (self.value(text)?, literal_of(pattern)?);
        let flags = flags.first().map(literal_of).transpose()?;
        let source = match flags {
            None | Some("g") => pattern.to_owned(),
            Some(flags) => format!("(?{}){pattern}", flags.replace('g', "")),
        };
        if !text.data_type.is_string() || is_cut_short_by_datafusion(&source) {
            return not_impl_err!("this form of regexp_replace is not supported");
        }
        let pattern = Pattern::try_new(&source)?;
        let (mut groups, mut words, mut recipe) = (vec![0], String::new(), Vec::new());
        let add_group = |group, words: &mut String| {
            if pattern.has_group(group) {
                recipe.extend([words.len() as u32, 2 * index_in(&mut groups, group) as u32]);
            }
        };
        let template = with_dollars(literal_of(template)?)?;
        let named = |name: &str| pattern.group_named(name);
        interpolate::string(&template, add_group, named, &mut words);
        recipe.extend([words.len() as u32, NOTHING]);

        let (table, recipe) = (self.table(pattern.table(&groups)?), self.table(recipe));
        let (marks, words) = (2 * groups.len(), self.literal(&words.into())?);
        let is_global = flags.is_some_and(|flags| flags.contains('g'));
        self.makes_text = true;
        let code = format!(
            "with_matches_replaced<{marks}>(job, {text}, {table}, {words}, {recipe}, {is_global}, fault)"
        );
        self.apply(to, &[&text], code)
    }
}

/// SQL's `\1` and `\\1` as the regex crate's `${1}`.
fn with_dollars(template: &str) -> Result<String> {
    let reference = regex::Regex::new(r"\\\\?(?<group>\d+)");
    let reference = reference.map_err(|error| internal_datafusion_err!("{error}"))?;
    Ok(reference.replace_all(template, "$${$group}").into_owned())
}

/// DataFusion takes any `^…(…)….*$` to match the whole text, which an alternation need not.
fn is_cut_short_by_datafusion(pattern: &str) -> bool {
    let is_whole = syntax::parse(pattern).is_ok_and(|tree| {
        let looks = tree.properties();
        looks.look_set_prefix().contains_anchor_haystack()
            && looks.look_set_suffix().contains_anchor_haystack()
    });
    pattern.starts_with('^') && pattern.ends_with(".*$") && !is_whole
}
