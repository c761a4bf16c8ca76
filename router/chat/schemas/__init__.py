"""Compiles JSON Schemas, regexes and client grammars to llguidance's Lark, for guided decoding.

llguidance's own JSON compiler fixes the order of keys and cannot write XML-style arguments.
`constraints.py` is the entry point, and `compiler.py` takes each schema through these stages:

1. `parse/schema_parser.py` reads any draft into `Schema` objects, and resolves `$ref`.
2. `simplify/cases.py` expands combinators (`anyOf`, `not`, `if`...) into a union of cases.
3. `simplify/shape_builder.py` merges the keywords of each case, giving one shape for each value.
4. `emit/json_rules.py` or `emit/tagged_rules.py` writes shapes as rules, using `terminals/`.
5. After generation, `validation.py` checks strict output against the whole schema.

A *kind* is a JSON type, with numbers split into "integer" and "fraction".
A *case* is a conjunction of schemas with no choice left: one term of a disjunctive normal form.
A *shape* is a plain union of constants, strings, numbers, and arrays and objects of other shapes.
A *path* locates a keyword in the request, such as `tools[0].parameters.required`.
To *relax* a keyword is to leave it out of the grammar, and report its path as unenforced. A stage
does this when no grammar can express the keyword, or when its step budget or size limit runs out.
"""
