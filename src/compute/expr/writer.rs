//! Writes a kernel's source: columns, literals, and the expressions that choose what to evaluate.
//!
//! An operand that a row does not need, such as a branch not taken, is inside an `if`. It is then
//! neither read nor able to fail.

use std::cmp::Ordering;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal,
    NegativeExpr, NotExpr, TryCastExpr,
};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use itertools::Itertools;

use super::constants::{Constant, Constants};
use super::functions::literal;
use super::words::Condition;
use super::{Generated, Place, index_in};
use crate::array::{fixed_width, plain_type};
use crate::compute::HOST_NAN;
use crate::compute::values::Kind;

/// More would take seconds to compile.
const MOST_NODES: usize = 600;
/// Writing recurses.
const MOST_DEPTH: usize = 100;
/// The `is_valid` of a value that is never null.
const ALWAYS: &str = "true";

pub(super) type Expr = Arc<dyn PhysicalExpr>;

/// An expression's result, as source that is cheap to repeat. A dictionary's has its values' type.
#[derive(Clone)]
pub(super) struct Value {
    pub(super) code: String,
    pub(super) is_valid: String,
    pub(super) data_type: DataType,
}

pub(super) struct Writer<'a> {
    pub(super) schema: &'a Schema,
    /// Whether the kernel needs room for strings.
    pub(super) makes_text: bool,
    body: String,
    inputs: Vec<Place>,
    constants: Constants,
    variables: usize,
    nodes: usize,
    depth: usize,
    is_in_condition: bool,
}

/// What kernels call values of the type.
pub(super) fn c_type(data_type: &DataType) -> Result<String> {
    if data_type.is_null() {
        return Ok("bool".into());
    }
    let letter = match Kind::of_comparable(data_type)? {
        Kind::Bit => return Ok("bool".into()),
        Kind::Views => return Ok("Text".into()),
        Kind::Unsigned => 'u',
        Kind::Float => 'f',
        _ => 'i',
    };
    Ok(format!("{letter}{}", 8 * fixed_width(data_type)?))
}

impl Value {
    pub(super) fn null(data_type: &DataType) -> Result<Self> {
        Ok(Self {
            code: format!("{}{{}}", c_type(data_type)?),
            is_valid: "false".into(),
            data_type: plain_type(data_type).clone(),
        })
    }

    /// A boolean that is never null.
    pub(super) fn condition(code: String) -> Self {
        Self {
            code: format!("({code})"),
            is_valid: ALWAYS.into(),
            data_type: DataType::Boolean,
        }
    }

    /// Source for whether this boolean is `wanted`, and so not null.
    pub(super) fn is(&self, wanted: bool) -> String {
        format!("({} && {} == {wanted})", self.is_valid, self.code)
    }

    /// The same value, but null unless `condition` holds.
    pub(super) fn only_if(self, condition: &str) -> Self {
        let is_valid = format!("({} && {condition})", self.is_valid);
        Self { is_valid, ..self }
    }

    /// A float's bits as an integer, and any other value as it is.
    fn as_bits(&self) -> Self {
        let (code, data_type) = match self.data_type {
            DataType::Float32 => (format!("bit_cast<u32>({self})"), DataType::UInt32),
            DataType::Float64 => (format!("bit_cast<u64>({self})"), DataType::UInt64),
            _ => return self.clone(),
        };
        let is_valid = self.is_valid.clone();
        Self {
            code,
            is_valid,
            data_type,
        }
    }

    fn is_nullable(&self) -> bool {
        self.is_valid != ALWAYS
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.code)
    }
}

impl<'a> Writer<'a> {
    pub(super) fn kernel(exprs: Vec<Expr>, schema: &'a Schema) -> Result<Generated> {
        let mut writer = Self {
            schema,
            makes_text: false,
            body: String::new(),
            inputs: Vec::new(),
            constants: Constants::default(),
            variables: 0,
            nodes: 0,
            depth: 0,
            is_in_condition: false,
        };
        let (mut declarations, mut stores, mut outputs) =
            (String::new(), String::new(), Vec::new());
        for (index, expr) in exprs.iter().enumerate() {
            let value = writer.value(expr)?;
            Kind::of(&value.data_type)?;
            let c_type = c_type(&value.data_type)?;
            declarations += &format!("{c_type} out{index}{{}}; bool has{index} = false;\n");
            writer.line(format!(
                "out{index} = {value}; has{index} = {};",
                value.is_valid
            ));
            stores += &format!("output(job, {index}, row, out{index}, has{index});\n");
            outputs.push((expr.data_type(schema)?, value.is_nullable()));
        }
        let body = writer.body;
        Ok(Generated {
            exprs,
            outputs,
            inputs: writer.inputs,
            constants: writer.constants,
            makes_text: writer.makes_text,
            can_fault: body.contains("fault"),
            text: format!(
                "constexpr unsigned long long INVALID = {HOST_NAN}ull;\n\
                 #include \"evaluate.cuh\"\n\
                 KERNEL(ROW_THREADS) evaluate(Evaluate job) {{\n\
                 u32 row = own_row(); bool fault = false;\n\
                 {declarations}if (row < job.rows) {{\n{body}}}\n\
                 {stores}if (fault) report(job.fault, row, 0);\n}}\n"
            ),
            module: OnceLock::new(),
        })
    }

    /// Writes what evaluates `expr`.
    pub(super) fn value(&mut self, expr: &Expr) -> Result<Value> {
        (self.nodes, self.depth) = (self.nodes + 1, self.depth + 1);
        if self.nodes > MOST_NODES || self.depth > MOST_DEPTH {
            return not_impl_err!("the expressions are too large to compile quickly");
        }
        let condition = (!self.is_in_condition).then(|| Condition::of(expr, self.schema));
        let value = match condition.flatten() {
            Some(condition) => self.by_codes(condition, expr)?,
            None => self.node(expr)?,
        };
        self.depth -= 1;
        if value.data_type != *plain_type(&expr.data_type(self.schema)?) {
            return not_impl_err!("the types in {expr} are not supported");
        }
        Ok(value)
    }

    /// Writes what looks `expr` up, and evaluates it for the rows that have no answer there.
    fn by_codes(&mut self, condition: Condition, expr: &Expr) -> Result<Value> {
        let input = self.input_at(Place::column(condition.column));
        let answers = self.constants.add(Constant::Answers(condition));
        let mut result = self.variable(&DataType::Boolean, ALWAYS)?;
        self.line(format!(
            "if (u32 answer = answer_for(job, {input}, {answers}, row)) {{\n\
             {result} = answer == 3; {} = answer > 1;\n}} else {{",
            result.is_valid
        ));
        self.is_in_condition = true;
        let evaluated = self.node(expr)?;
        self.is_in_condition = false;
        self.assign(&result, &evaluated);
        self.line("}");
        if !evaluated.is_nullable() {
            result.is_valid = ALWAYS.into();
        }
        Ok(result)
    }

    fn node(&mut self, expr: &Expr) -> Result<Value> {
        if let Some(place) = Place::of(expr.as_ref(), self.schema) {
            self.input(place, expr)
        } else if let Some(literal) = expr.downcast_ref::<Literal>() {
            self.literal(literal.value())
        } else if expr.is::<ScalarSubqueryExpr>() {
            self.subquery(expr)
        } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            self.binary(binary, &expr.data_type(self.schema)?)
        } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
            self.case(case, &expr.data_type(self.schema)?)
        } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
            self.in_list(list)
        } else if let Some(like) = expr.downcast_ref::<LikeExpr>() {
            self.like(like)
        } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let value = self.value(cast.expr())?;
            self.cast(value, cast.cast_type(), cast.cast_options().safe)
        } else if let Some(cast) = expr.downcast_ref::<TryCastExpr>() {
            let value = self.value(cast.expr())?;
            self.cast(value, cast.cast_type(), true)
        } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
            self.call(call)
        } else if let Some(negative) = expr.downcast_ref::<NegativeExpr>() {
            self.negative(negative.arg())
        } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
            let value = self.value(not.arg())?;
            self.not(&value)
        } else if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
            Ok(Value::condition(format!(
                "!{}",
                self.value(test.arg())?.is_valid
            )))
        } else if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
            Ok(Value::condition(self.value(test.arg())?.is_valid))
        } else {
            not_impl_err!("the expression {expr} is not supported")
        }
    }

    fn line(&mut self, line: impl AsRef<str>) {
        self.body.push_str(line.as_ref());
        self.body.push('\n');
    }

    /// Declares a variable and its validity.
    fn variable(&mut self, data_type: &DataType, is_valid: &str) -> Result<Value> {
        self.variables += 1;
        let (code, flag) = (
            format!("v{}", self.variables),
            format!("k{}", self.variables),
        );
        self.line(format!(
            "{} {code}{{}}; bool {flag} = {is_valid};",
            c_type(data_type)?
        ));
        Ok(Value {
            code,
            is_valid: flag,
            data_type: plain_type(data_type).clone(),
        })
    }

    fn assign(&mut self, to: &Value, from: &Value) {
        self.line(format!(
            "{to} = {from}; {} = {};",
            to.is_valid, from.is_valid
        ));
    }

    /// The value of `code`, which is run only if no operand is null, and otherwise null.
    pub(super) fn apply(
        &mut self,
        data_type: &DataType,
        operands: &[&Value],
        code: impl AsRef<str>,
    ) -> Result<Value> {
        let mut nullable = operands.iter().filter(|operand| operand.is_nullable());
        let is_valid = nullable
            .by_ref()
            .map(|operand| &operand.is_valid)
            .join(" && ");
        self.guarded(
            data_type,
            Some(is_valid).filter(|v| !v.is_empty()),
            code.as_ref(),
        )
    }

    fn guarded(&mut self, of: &DataType, is_valid: Option<String>, code: &str) -> Result<Value> {
        let mut result = self.variable(of, is_valid.as_deref().unwrap_or(ALWAYS))?;
        self.line(format!("if ({}) {result} = {code};", result.is_valid));
        if is_valid.is_none() {
            result.is_valid = ALWAYS.into();
        }
        Ok(result)
    }

    /// The number by which the kernel reads the array at `place`.
    pub(super) fn input_at(&mut self, place: Place) -> usize {
        index_in(&mut self.inputs, place)
    }

    /// Source for the address of `words`.
    pub(super) fn table(&mut self, words: Vec<u32>) -> String {
        format!(
            "table_at(job, {})",
            self.constants.add(Constant::Table(words))
        )
    }

    fn input(&mut self, place: Place, expr: &Expr) -> Result<Value> {
        let data_type = expr.data_type(self.schema)?;
        Kind::of(&data_type)?;
        let input = self.input_at(place);
        // A dictionary's values may be null, whatever its column declares.
        let is_nullable = expr.nullable(self.schema)? || *plain_type(&data_type) != data_type;
        let is_valid = is_nullable.then(|| format!("has_input(job, {input}, row)"));
        let code = format!("input<{}>(job, {input}, row)", c_type(&data_type)?);
        self.guarded(&data_type, is_valid, &code)
    }

    fn constant(&mut self, data_type: &DataType, constant: Constant) -> Result<Value> {
        let c_type = c_type(data_type)?;
        Ok(Value {
            code: format!("constant<{c_type}>(job, {})", self.constants.add(constant)),
            is_valid: ALWAYS.into(),
            data_type: plain_type(data_type).clone(),
        })
    }

    pub(super) fn literal(&mut self, value: &ScalarValue) -> Result<Value> {
        match value.is_null() {
            true => Value::null(&value.data_type()),
            false => self.constant(&value.data_type(), Constant::Value(value.clone())),
        }
    }

    fn subquery(&mut self, expr: &Expr) -> Result<Value> {
        let data_type = expr.data_type(self.schema)?;
        let value = self.constant(&data_type, Constant::Subquery(Arc::clone(expr)))?;
        let has_value = self.constant(&DataType::Boolean, Constant::HasValue(Arc::clone(expr)))?;
        Ok(value.only_if(&has_value.code))
    }

    pub(super) fn not(&mut self, value: &Value) -> Result<Value> {
        self.apply(&DataType::Boolean, &[value], format!("!{value}"))
    }

    /// `AND` if `decisive` is false and `OR` if it is true, in three-valued logic.
    pub(super) fn connect(
        &mut self,
        left: &Value,
        decisive: bool,
        right: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let mut result = self.variable(&DataType::Boolean, ALWAYS)?;
        self.line(format!(
            "{result} = {decisive}; if (!{}) {{",
            left.is(decisive)
        ));
        let right = right(self)?;
        self.line(format!(
            "if (!{}) {{ {result} = {}; {} = {} && {}; }}\n}}",
            right.is(decisive),
            !decisive,
            result.is_valid,
            left.is_valid,
            right.is_valid
        ));
        if !left.is_nullable() && !right.is_nullable() {
            result.is_valid = ALWAYS.into();
        }
        Ok(result)
    }

    /// The greatest or the least of those `values` that are not null.
    pub(super) fn extreme(&mut self, values: &[Value], is_least: bool) -> Result<Value> {
        let best = self.variable(&values[0].data_type, "false")?;
        for value in values {
            let (low, high) = if is_least {
                (value, &best)
            } else {
                (&best, value)
            };
            let (has_value, has_best) = (&value.is_valid, &best.is_valid);
            self.line(format!(
                "if ({has_value} && (!{has_best} || precedes({low}, {high}))) {{"
            ));
            self.assign(&best, value);
            self.line("}");
        }
        Ok(best)
    }

    fn case(&mut self, case: &CaseExpr, data_type: &DataType) -> Result<Value> {
        let subject = case.expr().map(|expr| self.value(expr)).transpose()?;
        let mut result = self.variable(data_type, "false")?;
        let mut is_nullable = case.else_expr().is_none();
        let mut take = |this: &mut Self, branch: &Expr| -> Result<()> {
            let value = this.value(branch)?;
            let value = this.cast(value, data_type, false)?;
            is_nullable |= value.is_nullable();
            this.assign(&result, &value);
            Ok(())
        };
        self.line("do {");
        for (when, then) in case.when_then_expr() {
            let mut condition = self.value(when)?;
            if let Some(subject) = &subject {
                condition = self.same_bits(subject, &condition)?;
            }
            self.line(format!("if {} {{", condition.is(true)));
            take(self, then)?;
            self.line("break;\n}");
        }
        if let Some(otherwise) = case.else_expr() {
            take(self, otherwise)?;
        }
        self.line("} while (false);");
        if !is_nullable {
            result.is_valid = ALWAYS.into();
        }
        Ok(result)
    }

    /// Equality outside `=`, to which the two zeros of floats differ.
    pub(super) fn same_bits(&mut self, left: &Value, right: &Value) -> Result<Value> {
        self.compare(Operator::Eq, &left.as_bits(), &right.as_bits())
    }

    fn in_list(&mut self, list: &InListExpr) -> Result<Value> {
        let value = self.value(list.expr())?;
        let (mut members, mut others) = (Vec::new(), Vec::new());
        for item in list.list() {
            match literal(item) {
                Some(member) if !member.is_null() && member.data_type() == value.data_type => {
                    members.push(match member {
                        ScalarValue::Float32(Some(float)) => float.to_bits().into(),
                        ScalarValue::Float64(Some(float)) => float.to_bits().into(),
                        other => other.clone(),
                    });
                }
                _ => others.push(item),
            }
        }
        members.sort_by(|left, right| left.partial_cmp(right).unwrap_or(Ordering::Equal));
        let set = self.constants.add(Constant::Set(members));
        let code = format!("is_in(job, {set}, {})", value.as_bits());
        let mut found = self.apply(&DataType::Boolean, &[&value], code)?;
        for item in others {
            found = self.connect(&found, true, |this| {
                let item = this.value(item)?;
                this.same_bits(&value, &item)
            })?;
        }
        match list.negated() {
            true => self.not(&found),
            false => Ok(found),
        }
    }
}
