//! Writes `LIKE` and the functions of strings.

use std::sync::LazyLock;

use arrow::datatypes::DataType;
use datafusion::common::{Result, not_impl_err};
use datafusion::functions::string::btrim::BTrimFunc;
use datafusion::functions::string::contains::ContainsFunc;
use datafusion::functions::string::ends_with::EndsWithFunc;
use datafusion::functions::string::lower::LowerFunc;
use datafusion::functions::string::ltrim::LtrimFunc;
use datafusion::functions::string::octet_length::OctetLengthFunc;
use datafusion::functions::string::replace::ReplaceFunc;
use datafusion::functions::string::rtrim::RtrimFunc;
use datafusion::functions::string::split_part::SplitPartFunc;
use datafusion::functions::string::starts_with::StartsWithFunc;
use datafusion::functions::string::upper::UpperFunc;
use datafusion::functions::unicode::character_length::CharacterLengthFunc;
use datafusion::functions::unicode::left::LeftFunc;
use datafusion::functions::unicode::right::RightFunc;
use datafusion::functions::unicode::strpos::StrposFunc;
use datafusion::functions::unicode::substr::SubstrFunc;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::LikeExpr;
use itertools::Itertools;

use super::functions::{is, literal, literal_text};
use super::writer::{Value, Writer};

/// A sigma's lower case depends on where in a word it is.
static LOWER_CASE: LazyLock<Vec<u32>> =
    LazyLock::new(|| case_table(|it| it.to_lowercase().filter(move |_| it != 'Σ')));
static UPPER_CASE: LazyLock<Vec<u32>> = LazyLock::new(|| case_table(char::to_uppercase));

impl Writer<'_> {
    pub(super) fn like(&mut self, like: &LikeExpr) -> Result<Value> {
        let (text, pattern) = (self.value(like.expr())?, self.value(like.pattern())?);
        if !text.data_type.is_string() || text.data_type != pattern.data_type {
            return not_impl_err!("LIKE on {} is not supported", text.data_type);
        }
        let code = match like.case_insensitive() {
            false => format!("matches<false>({text}, {pattern})"),
            true if literal_text(like.pattern()).is_some_and(str::is_ascii) => {
                format!("matches_in_any_case({text}, {pattern}, fault)")
            }
            true => return not_impl_err!("ILIKE is supported only with a literal in ASCII"),
        };
        let code = format!("{code} != {}", like.negated());
        self.apply(&DataType::Boolean, &[&text, &pattern], code)
    }

    /// Source for those of `parts` that are not null, end to end.
    pub(super) fn concatenated(&mut self, parts: &[&Value]) -> Result<String> {
        if let Some(part) = parts.iter().find(|part| !part.data_type.is_string()) {
            return not_impl_err!("concatenating {} is not supported", part.data_type);
        }
        let or_empty = |part: &&Value| format!("{} ? {part} : Text{{}}", part.is_valid);
        Ok(self.made("concatenated", &parts.iter().map(or_empty).join(", ")))
    }

    /// Source for a function whose first argument is `text`, and which is null if any argument is.
    pub(super) fn of_text(
        &mut self,
        call: &ScalarFunctionExpr,
        text: &Value,
        rest: &[Value],
    ) -> Result<Option<String>> {
        let letter = |value: &Value| match &value.data_type {
            DataType::Int64 => 'n',
            other if other.is_string() => 's',
            _ => '?',
        };
        let kinds: String = rest.iter().map(letter).collect();
        let all = [text].into_iter().chain(rest).join(", ");
        let (trims_start, trims_end) = (
            is::<BTrimFunc>(call) || is::<LtrimFunc>(call),
            is::<BTrimFunc>(call) || is::<RtrimFunc>(call),
        );
        let trimmed = format!("trimmed<{trims_start}, {trims_end}>");
        Ok(Some(match kinds.as_str() {
            "" if is::<CharacterLengthFunc>(call) => format!("count_characters({all})"),
            "" if is::<OctetLengthFunc>(call) => format!("{text}.size"),
            "" if is::<LowerFunc>(call) => self.in_case(text, b'A', &LOWER_CASE),
            "" if is::<UpperFunc>(call) => self.in_case(text, b'a', &UPPER_CASE),
            "" if trims_start || trims_end => {
                format!("{trimmed}({text}, {})", self.literal(&" ".into())?)
            }
            "s" if trims_start || trims_end => format!("{trimmed}({all})"),
            "s" if is::<StartsWithFunc>(call) => format!("starts_with({all})"),
            "s" if is::<EndsWithFunc>(call) => format!("ends_with({all})"),
            "s" if is::<ContainsFunc>(call) => format!("contains({all})"),
            "s" if is::<StrposFunc>(call) => format!("position_of({all})"),
            "n" if is::<LeftFunc>(call) => format!("left_of({all})"),
            "n" if is::<RightFunc>(call) => format!("right_of({all})"),
            "n" if is::<SubstrFunc>(call) => format!("suffix({all}, fault)"),
            "nn" if is::<SubstrFunc>(call) => format!("substring({all}, fault)"),
            // With a literal 0, DataFusion fails even for a null.
            "sn" if literal(&call.args()[2]) == Some(&0_i64.into()) => return Ok(None),
            "sn" if is::<SplitPartFunc>(call) => format!("split_part({all}, fault)"),
            "ss" if is::<ReplaceFunc>(call) => self.made("replaced", &all),
            _ => return Ok(None),
        }))
    }

    fn in_case(&mut self, text: &Value, first_letter: u8, table: &[u32]) -> String {
        let table = self.table(table.to_vec());
        self.made("in_case", &format!("{text}, {first_letter}, {table}"))
    }

    fn made(&mut self, function: &str, arguments: &str) -> String {
        self.makes_text = true;
        format!("{function}(job, fault, {arguments})")
    }
}

/// What the kernels' `in_case` takes, from the same Unicode tables that DataFusion uses.
fn case_table<I: Iterator<Item = char>>(convert: impl Fn(char) -> I) -> Vec<u32> {
    let packed = |text: String| text.bytes().rfold(0, |all, it| all << 8 | u64::from(it));
    let changed = ('\u{80}'..=char::MAX).filter(|it| !convert(*it).eq([*it]));
    let entries = changed.map(|it| {
        let (old, new) = (packed(it.into()), packed(convert(it).collect()));
        [old as u32, new as u32, (new >> 32) as u32]
    });
    let entries = entries.sorted().collect_vec();
    [&[entries.len() as u32], entries.as_flattened()].concat()
}
