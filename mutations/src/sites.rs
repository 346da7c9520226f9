//! Finds the pieces of a Rust file that can be switched at run time.
//!
//! An edit of one operator is no expression, so it cannot be woven as it is. The smallest site
//! around it can.

use std::ops::Range;

use anyhow::Result;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Block, Expr, ReturnType, Signature, UnOp};

/// Byte ranges of expressions, and of the statements of whole functions.
#[derive(Default)]
pub struct Sites(Vec<Range<usize>>);

impl Sites {
    pub fn of(text: &str) -> Result<Self> {
        let mut sites = Self::default();
        sites.visit_file(&syn::parse_str(text)?);
        Ok(sites)
    }

    /// Returns nothing for code that the compiler evaluates.
    pub fn around(&self, edit: &Range<usize>) -> Option<Range<usize>> {
        let around = self.0.iter().filter(|site| site.start <= edit.start && edit.end <= site.end);
        around.min_by_key(|site| site.len()).cloned()
    }

    fn add(&mut self, node: &impl Spanned) {
        self.0.push(node.span().byte_range());
    }

    fn function(&mut self, signature: &Signature, body: &Block) {
        if signature.constness.is_some() {
            return;
        }
        // Two bodies would give `impl Trait` two types.
        let is_opaque = matches!(&signature.output, ReturnType::Type(_, it) if has_impl(it));
        if let Some((first, last)) = body.stmts.first().zip(body.stmts.last())
            && !is_opaque
        {
            self.0.push(first.span().byte_range().start..last.span().byte_range().end);
        }
        self.visit_block(body);
    }

    /// A new operator may bind differently, so a whole chain of operators is one site.
    fn operands(&mut self, expression: &Expr) {
        match expression {
            Expr::Binary(chain) => {
                self.operands(&chain.left);
                self.operands(&chain.right);
            }
            operand => self.visit_expr(operand),
        }
    }
}

impl Visit<'_> for Sites {
    fn visit_item_fn(&mut self, item: &syn::ItemFn) {
        self.function(&item.sig, &item.block);
    }

    fn visit_impl_item_fn(&mut self, item: &syn::ImplItemFn) {
        self.function(&item.sig, &item.block);
    }

    fn visit_trait_item_fn(&mut self, item: &syn::TraitItemFn) {
        item.default.iter().for_each(|body| self.function(&item.sig, body));
    }

    fn visit_expr(&mut self, expression: &Expr) {
        match expression {
            Expr::Const(_) => return,
            Expr::Repeat(array) => return self.visit_expr(&array.expr),
            Expr::Binary(_) if !binds(expression) => {
                self.add(expression);
                return self.operands(expression);
            }
            Expr::Unary(unary) if !matches!(unary.op, UnOp::Deref(_)) => self.add(expression),
            Expr::Struct(literal) if literal.rest.is_some() => self.add(expression),
            Expr::Match(choice) => {
                self.add(expression);
                let guards = choice.arms.iter().filter_map(|arm| arm.guard.as_ref());
                guards.filter(|(_, guard)| !binds(guard)).for_each(|(_, guard)| self.add(guard));
            }
            _ => {}
        }
        visit::visit_expr(self, expression);
    }

    fn visit_item_const(&mut self, _: &syn::ItemConst) {}
    fn visit_impl_item_const(&mut self, _: &syn::ImplItemConst) {}
    /// Only the closure of a lazy static runs later.
    fn visit_item_static(&mut self, item: &syn::ItemStatic) {
        if let Expr::Call(call) = &*item.expr {
            let closures = call.args.iter().filter(|it| matches!(it, Expr::Closure(_)));
            closures.for_each(|closure| self.visit_expr(closure));
        }
    }
    fn visit_generic_argument(&mut self, _: &syn::GenericArgument) {}
    fn visit_pat(&mut self, _: &syn::Pat) {}
    fn visit_type(&mut self, _: &syn::Type) {}
}

/// Whether it is a condition with a `let`, whose names the code after it needs.
fn binds(expression: &Expr) -> bool {
    match expression {
        Expr::Let(_) => true,
        Expr::Binary(chain) => binds(&chain.left) || binds(&chain.right),
        _ => false,
    }
}

fn has_impl(returned: &syn::Type) -> bool {
    struct Search(bool);
    impl Visit<'_> for Search {
        fn visit_type_impl_trait(&mut self, _: &syn::TypeImplTrait) {
            self.0 = true;
        }
    }
    let mut search = Search(false);
    search.visit_type(returned);
    search.0
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "// Größe
        const LIMIT: usize = 4 << 2;
        static LAZY: LazyLock<u8> = LazyLock::new(|| 6 >> 1);
        fn chain(a: usize) -> usize { let b = a + 2 * (a - 1); b }
        fn opaque(a: usize) -> impl Iterator<Item = usize> { 0..a / 3 }
        fn bound(a: Option<u8>) { if let Some(b) = a && b > 1 { drop([b; 5 % 2]) } }
        fn arms(a: u8) -> u8 { 1 ^ match a { 0 if a.is_power_of_two() => 7, 1 => 8, _ => 9 } }";

    #[test]
    fn an_edit_is_widened_to_the_smallest_piece_that_can_be_switched() {
        let sites = Sites::of(TEXT).unwrap();
        for (edit, site) in [
            ("<<", None),
            (">>", Some("6 >> 1")),
            ("*", Some("a + 2 * (a - 1)")),
            ("- 1", Some("a - 1")),
            ("let b = a + 2 * (a - 1); b", Some("let b = a + 2 * (a - 1); b")),
            ("0..a / 3", None),
            ("/ 3", Some("a / 3")),
            ("b > 1", Some("b > 1")),
            ("%", Some("if let Some(b) = a && b > 1 { drop([b; 5 % 2]) }")),
            ("a.is_power_of_two()", Some("a.is_power_of_two()")),
            ("1 => 8,", Some("match a { 0 if a.is_power_of_two() => 7, 1 => 8, _ => 9 }")),
        ] {
            let start = TEXT.find(edit).unwrap();
            let found = sites.around(&(start..start + edit.len()));
            assert_eq!(found.map(|range| &TEXT[range]), site, "{edit}");
        }
    }
}
