// Walks a parsed template.
#include "engine/template/jinja/jinja.h"
#include "engine/template/jinja/print.h"
#include "engine/template/jinja/syntax.h"

struct binding {
    struct value name;
    struct value value;
    struct binding *next;
};

// The template, each turn of a loop, each call of a macro and each captured block has one.
struct scope {
    struct work *work;
    const struct dict *variables;
    const struct scope *parent;
    struct binding *bindings;
};

struct macro {
    const struct node *node;
    const struct scope *scope;
};

// A loop's condition sees what earlier turns have done, so items are tested only when needed.
struct loop {
    const struct node *node;
    const struct scope *scope;
    struct value candidates;
    size_t tested;
    struct value items;
    size_t index;
};

enum flow {
    FLOW_ON,
    FLOW_BREAK,
    FLOW_CONTINUE,
};

static struct value evaluate(struct scope *scope, const struct node *node);
static enum flow execute(struct scope *scope, const struct node *body, struct value *output);

static struct scope *inner_scope(const struct scope *parent)
{
    struct scope *scope = work_allocate(parent->work, sizeof *scope);
    *scope = (struct scope){.work = parent->work, .variables = parent->variables, .parent = parent};
    return scope;
}

static struct binding *find_binding(const struct scope *scope, struct value name)
{
    struct binding *binding = scope->bindings;
    while (binding && !value_equal(scope->work, binding->name, name)) {
        binding = binding->next;
    }
    return binding;
}

static void bind_name(struct scope *scope, struct value name, struct value value)
{
    struct binding *binding = find_binding(scope, name);
    if (!binding) {
        binding = work_allocate(scope->work, sizeof *binding);
        *binding = (struct binding){.name = name, .next = scope->bindings};
        scope->bindings = binding;
    }
    binding->value = value;
}

static struct value look_up(const struct scope *scope, struct value name)
{
    const struct scope *at = scope;
    do {
        const struct binding *binding = find_binding(at, name);
        if (binding) {
            return binding->value;
        }
    } while ((at = at->parent));
    const struct value *variable = dict_find(scope->work, scope->variables, name);
    if (variable) {
        return *variable;
    }
    const struct builtin *function = builtin_find(jinja_functions, name);
    return function ? (struct value){.kind = VALUE_FUNCTION, .function = function}
                    : value_undefined(name);
}

static void assign(struct scope *scope, const struct node *target, struct value value)
{
    if (target->kind == NODE_VARIABLE) {
        bind_name(scope, target->value, value);
        return;
    }
    if (target->kind == NODE_ATTRIBUTE) {
        struct value holder = evaluate(scope, target->subject);
        if (holder.kind != VALUE_NAMESPACE) {
            value_reject(scope->work, holder, "setting an attribute");
        }
        dict_set(scope->work, holder.dict, target->value, value);
        return;
    }
    struct value list = value_iterate(scope->work, value);
    const struct node *part = target->arguments;
    size_t count = 0;
    for (; part && count < list.size; part = part->next) {
        assign(scope, part, list.items[count++]);
    }
    if (part || count < list.size) {
        WORK_FAIL(scope->work, "too %s values to unpack", part ? "few" : "many");
    }
}

static bool loop_reaches(struct loop *loop, size_t index)
{
    while (loop->items.size <= index && loop->tested < loop->candidates.size) {
        struct value item = loop->candidates.items[loop->tested++];
        struct scope *scope = inner_scope(loop->scope);
        assign(scope, loop->node->target, item);
        if (value_is_true(evaluate(scope, loop->node->condition))) {
            list_push(scope->work, &loop->items, item);
        }
    }
    return index < loop->items.size;
}

static struct value loop_attribute(struct loop *loop, struct value name)
{
    size_t index = loop->index;
    if (value_is_string(name, "index0") || value_is_string(name, "index")) {
        return value_integer((int64_t)index + value_is_string(name, "index"));
    }
    if (value_is_string(name, "first")) {
        return value_boolean(index == 0);
    }
    if (value_is_string(name, "last")) {
        return value_boolean(!loop_reaches(loop, index + 1));
    }
    if (value_is_string(name, "previtem") && index > 0) {
        return loop->items.items[index - 1];
    }
    if (value_is_string(name, "nextitem") && loop_reaches(loop, index + 1)) {
        return loop->items.items[index + 1];
    }
    if (value_is_string(name, "depth0") || value_is_string(name, "depth")) {
        return value_integer(value_is_string(name, "depth"));
    }
    bool counts_back = value_is_string(name, "revindex") || value_is_string(name, "revindex0");
    if (!counts_back && !value_is_string(name, "length")) {
        return value_undefined(name);
    }
    loop_reaches(loop, SIZE_MAX);
    size_t passed = counts_back ? index + value_is_string(name, "revindex0") : 0;
    return value_integer((int64_t)(loop->items.size - passed));
}

// As in Jinja, the `else` runs unless a turn has reached the end of the body.
static enum flow execute_for(struct scope *scope, const struct node *node, struct value *output)
{
    struct value list = value_iterate(scope->work, evaluate(scope, node->subject));
    struct loop *loop = work_allocate(scope->work, sizeof *loop);
    *loop = (struct loop){.node = node,
                          .scope = scope,
                          .candidates = node->condition ? list : EMPTY_LIST,
                          .items = node->condition ? EMPTY_LIST : list};
    bool has_finished_a_turn = false;
    enum flow flow = FLOW_ON;
    for (size_t i = 0; flow != FLOW_BREAK && loop_reaches(loop, i); i++) {
        struct scope *turn = inner_scope(scope);
        loop->index = i;
        bind_name(turn, value_string("loop"), (struct value){.kind = VALUE_LOOP, .loop = loop});
        assign(turn, node->target, loop->items.items[i]);
        flow = execute(turn, node->body, output);
        has_finished_a_turn |= flow == FLOW_ON;
    }
    return has_finished_a_turn ? FLOW_ON : execute(inner_scope(scope), node->otherwise, output);
}

static struct value capture(struct scope *scope, const struct node *body)
{
    struct value text = EMPTY_STRING;
    execute(scope, body, &text);
    return text;
}

static struct value call_macro(const struct macro *macro, struct value positional,
                               const struct dict *named)
{
    struct scope *scope = inner_scope(macro->scope);
    size_t position = 0;
    size_t named_count = 0;
    for (const struct node *at = macro->node->arguments; at; at = at->next) {
        const struct value *given = dict_find(scope->work, named, at->value);
        if (position < positional.size) {
            bind_name(scope, at->value, positional.items[position++]);
        } else if (given) {
            bind_name(scope, at->value, *given);
            named_count++;
        } else {
            bind_name(scope, at->value,
                      at->subject ? evaluate(scope, at->subject) : value_undefined(at->value));
        }
    }
    if (position < positional.size || named_count < named->keys.size) {
        WORK_FAIL(scope->work, "the macro '%.*s' does not take these arguments",
                  STRING_ARGUMENTS(macro->node->value));
    }
    return capture(scope, macro->node->body);
}

// Returns the positional ones as a list. `named` may be NULL where the syntax allows none.
static struct value evaluate_arguments(struct scope *scope, const struct node *node,
                                       struct dict *named)
{
    struct value positional = EMPTY_LIST;
    for (const struct node *at = node->arguments; at; at = at->next) {
        if (at->keyword.kind == VALUE_STRING) {
            dict_set(scope->work, named, at->keyword, evaluate(scope, at));
        } else {
            list_push(scope->work, &positional, evaluate(scope, at));
        }
    }
    scope->work->line = node->line;
    return positional;
}

static struct value evaluate_call(struct scope *scope, const struct node *node)
{
    struct value subject = evaluate(scope, node->subject);
    struct value named = dict_new(scope->work);
    struct value positional = evaluate_arguments(scope, node, named.dict);
    if (node->builtin) {
        return builtin_apply(scope->work, node->builtin, subject, positional, named);
    }
    if (subject.kind == VALUE_MACRO) {
        return call_macro(subject.macro, positional, named.dict);
    }
    if (subject.kind != VALUE_FUNCTION || !subject.function) {
        value_reject(scope->work, subject, "a call");
    }
    return builtin_apply(scope->work, subject.function, NONE_VALUE, positional, named);
}

// The parser has found each argument's slot, so that an operator allocates nothing.
static struct value evaluate_builtin(struct scope *scope, const struct node *node)
{
    struct call call = {
        .work = scope->work, .builtin = node->builtin, .self = evaluate(scope, node->subject)};
    for (const struct node *at = node->arguments; at; at = at->next) {
        call.arguments[at->slot] = evaluate(scope, at);
    }
    scope->work->line = node->line;
    return node->builtin->run(&call);
}

static struct value evaluate_container(struct scope *scope, const struct node *node)
{
    struct value list = evaluate_arguments(scope, node, NULL);
    if (node->kind != NODE_DICT) {
        list.kind = node->kind == NODE_TUPLE ? VALUE_TUPLE : VALUE_LIST;
        return list;
    }
    struct value dict = dict_new(scope->work);
    for (size_t i = 0; i < list.size; i += 2) {
        dict_set(scope->work, dict.dict, list.items[i], list.items[i + 1]);
    }
    return dict;
}

static struct value evaluate_member(struct scope *scope, const struct node *node)
{
    struct value subject = evaluate(scope, node->subject);
    struct value key = node->kind == NODE_ITEM ? evaluate(scope, node->arguments) : node->value;
    if (subject.kind == VALUE_LOOP) {
        return loop_attribute(subject.loop, key);
    }
    return (node->kind == NODE_ITEM ? value_item : value_attribute)(scope->work, subject, key);
}

static struct value evaluate_logic(struct scope *scope, const struct node *node)
{
    if (node->kind == NODE_CHOICE) {
        bool holds = value_is_true(evaluate(scope, node->condition));
        return evaluate(scope, holds ? node->subject : node->otherwise);
    }
    struct value left = evaluate(scope, node->subject);
    return value_is_true(left) == (node->kind == NODE_OR) ? left : evaluate(scope, node->arguments);
}

static struct value evaluate_by_kind(struct scope *scope, const struct node *node)
{
    switch (node->kind) {
    case NODE_VARIABLE:
        return look_up(scope, node->value);
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT:
        return evaluate_container(scope, node);
    case NODE_ATTRIBUTE:
    case NODE_ITEM:
        return evaluate_member(scope, node);
    case NODE_BUILTIN:
        return (node->builtin->parameters ? evaluate_builtin : evaluate_call)(scope, node);
    case NODE_CALL:
        return evaluate_call(scope, node);
    case NODE_AND:
    case NODE_OR:
    case NODE_CHOICE:
        return evaluate_logic(scope, node);
    case NODE_CAPTURE:
        return capture(inner_scope(scope), node->body);
    default:
        ASSERT(node->kind == NODE_CONSTANT);
        return node->value;
    }
}

static struct value evaluate(struct scope *scope, const struct node *node)
{
    scope->work->line = node->line;
    work_enter(scope->work);
    struct value value = evaluate_by_kind(scope, node);
    work_leave(scope->work);
    return value;
}

static enum flow execute_one(struct scope *scope, const struct node *node, struct value *output)
{
    struct work *work = scope->work;
    switch (node->kind) {
    case NODE_PRINT:
        string_append(work, output, value_to_string(work, evaluate(scope, node->subject)));
        return FLOW_ON;
    case NODE_IF: {
        bool holds = value_is_true(evaluate(scope, node->condition));
        return execute(scope, holds ? node->body : node->otherwise, output);
    }
    case NODE_FOR:
        return execute_for(scope, node, output);
    case NODE_SET:
        assign(scope, node->target, evaluate(scope, node->subject));
        return FLOW_ON;
    case NODE_MACRO: {
        struct macro *macro = work_allocate(work, sizeof *macro);
        *macro = (struct macro){.node = node, .scope = scope};
        bind_name(scope, node->value, (struct value){.kind = VALUE_MACRO, .macro = macro});
        return FLOW_ON;
    }
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static enum flow execute(struct scope *scope, const struct node *body, struct value *output)
{
    enum flow flow = FLOW_ON;
    work_enter(scope->work);
    for (; body && flow == FLOW_ON; body = body->next) {
        flow = execute_one(scope, body, output);
    }
    work_leave(scope->work);
    return flow;
}

struct value jinja_render(struct work *work, const struct jinja *jinja,
                          const struct dict *variables)
{
    struct scope scope = {.work = work, .variables = variables};
    return capture(&scope, jinja->body);
}
