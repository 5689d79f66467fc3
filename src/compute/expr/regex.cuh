// Walks the tables of automaton.rs. Bound by the two dependent loads for each byte.
#pragma once
#include "automaton_tables.cuh"
#include "new_text.cuh"

// Passes each action from byte `at` on to `act`, with the byte's place, until no thread is left.
template <class Act>
DEVICE void walk(const u32* table, Text text, u32 at, Act act) {
  const u8* classes = reinterpret_cast<const u8*>(table + CLASSES);
  u64 word = word_at(text, at & ~7u);
  for (u32 row = at ? table[LATER_START] : FIRST_START; row; at++) {
    u32 kind = at < text.size ? classes[u8(word >> at % 8 * 8)] : table[END_CLASS];
    if (at % 8 == 7) word = word_at(text, at + 1);
    u32 transition = table[row + kind];
    row = transition & low_bits(ROW_BITS);
    if (transition >> ROW_BITS) act(transition >> ROW_BITS, at);
  }
}

DEVICE bool has_match(Text text, const u32* table) {
  bool is_found = false;
  walk(table, text, 0, [&](u32, u32) { is_found = true; });
  return is_found;
}

// Whether there is a match from byte `from` on. If so, its marks are `found`.
template <u32 MARKS>
DEVICE bool find_match(Text text, const u32* table, u32 from, u32 (&found)[MARKS]) {
  u32 marks[2][MOST_THREADS][MARKS], side = 0;
  for (u32& mark : marks[0][0]) mark = NOTHING;
  found[0] = NOTHING;
  walk(table, text, from, [&](u32 place, u32 at) {
    auto follow = [&](u32 move, u32(&to)[MARKS]) {
#pragma unroll
      for (u32 i = 0; i < MARKS; i++)
        to[i] = move >> i & 1 ? at : marks[side][move >> MOST_MARKS][i];
    };
    const u32* action = table + table[ACTIONS] + place;
    if (action[0] != NOTHING) follow(action[0], found);
    for (u32 i = 0; i < action[1]; i++) follow(action[2 + i], marks[!side][i]);
    side = !side;
  });
  return found[0] != NOTHING;
}

// `recipe` has pairs of where a part of `words` ends and the mark of the group that follows it,
// until that is NOTHING.
template <u32 MARKS>
DEVICE Text with_matches_replaced(const Evaluate& job, Text text, const u32* table, Text words,
                                  const u32* recipe, bool is_global, bool& fault) {
  return new_text(job, fault, [&](Pieces& out) {
    u32 kept = 0, from = 0, last_end = NOTHING, found[MARKS];
    while (find_match(text, table, from, found)) {
      // An empty match may not touch the one before it.
      if (found[1] == last_end) {
        if (from == text.size) break;
        from = skip_characters(text, from, 1);
        continue;
      }
      out.add(between(text, kept, found[0]));
      for (u32 at = 0, start = 0;; start = recipe[at], at += 2) {
        out.add(between(words, start, recipe[at]));
        u32 mark = recipe[at + 1];
        if (mark == NOTHING) break;
        if (found[mark] != NOTHING) out.add(between(text, found[mark], found[mark + 1]));
      }
      kept = from = last_end = found[1];
      if (!is_global) break;
    }
    out.add(between(text, kept, text.size));
  });
}
