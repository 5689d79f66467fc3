// Reduces columns by group. A block takes a tile of one column. A thread takes several of its rows,
// and keeps what it has in registers for as long as their group is the same; it then adds to the
// group's cells with atomics that return nothing. Few groups have many copies of their cells, so
// that threads seldom meet, and a warp folds each group's copies afterwards. Bound by those
// atomics.
#include "float_sum.cuh"
#include "values.cuh"

// Tasks take turns by block, so that they share a tile's group ids in the cache.
DEVICE Task own_task(const Reduce& job) { return job.tasks[blockIdx.x % job.count]; }
DEVICE u32 own_tile(const Reduce& job) { return blockIdx.x / job.count; }

// The first cell counts a sum's terms, or holds one more than the best row so far.
DEVICE u64* cell(const Reduce& job, const Task& task, u32 index, u32 group, u32 copy) {
  return global(task.cells) + (u64(index) * job.groups + group) * job.copies + copy;
}

DEVICE bool picks_row(const Task& task) {
  return task.reducer == Reducer::Min || task.reducer == Reducer::Max;
}

// Calls `visit` with each of the thread's rows and its group.
template <class Visit>
DEVICE void for_own_rows(const Reduce& job, Visit visit) {
  u32 row = own_tile(job) * ROW_THREADS * ROWS_PER_THREAD + threadIdx.x;
  for (u32 i = 0; i < ROWS_PER_THREAD && row < job.rows; i++, row += ROW_THREADS) {
    visit(row, job.ids ? job.ids[row] : 0);
  }
}

template <class T>
DEVICE const T& slot_at(const Task& task, u32 row) {
  return reinterpret_cast<const T*>(global(task.values.slots.bytes))[row];
}

DEVICE Term term_at(const Task& task, u32 row) {
  Term term = term_of(slot_at<u64>(task, row));
  if (task.reducer == Reducer::FloatSum) return term;
  return half_of_square(term, task.reducer == Reducer::SquareHighs);
}

KERNEL(ROW_THREADS) find_windows(Reduce job) {
  Task task = own_task(job);
  if (!task.windows) return;
  for_own_rows(job, [&](u32 row, u32 group) {
    if (!is_set(task.values.validity, row)) return;
    Window own;
    if (task.reducer == Reducer::MergeFloatSums) {
      own = slot_at<FloatSum>(task, row).window;
    } else {
      Term term = term_at(task, row);
      own = {lowest_bin(term), term.specials};
    }
    Window* all = task.windows + group;
    const volatile Window* seen = all;
    if (own.lowest_bin > seen->lowest_bin) atomicMax(&all->lowest_bin, own.lowest_bin);
    if (own.specials && own.specials & ~seen->specials) atomicOr(&all->specials, own.specials);
  });
}

// Of two cells' contents, whether `ours` is the better. A null is better only than nothing.
DEVICE bool is_better(const Task& task, u64 ours, u64 theirs) {
  if (!ours || !theirs) return ours;
  if (!is_set(task.values.validity, ours - 1)) return false;
  if (!is_set(task.values.validity, theirs - 1)) return true;
  int order = compare_values(task.values, ours - 1, task.values, theirs - 1);
  return task.reducer == Reducer::Min ? order < 0 : order > 0;
}

DEVICE void pick_rows(const Reduce& job, const Task& task, u32 copy) {
  u32 current = 0;
  u64 best = 0;
  auto flush = [&] {
    u64* shared = cell(job, task, 0, current, copy);
    for (u64 held = *static_cast<volatile u64*>(shared); is_better(task, best, held);) {
      u64 seen = atomicCAS(shared, held, best);
      held = seen == held ? best : seen;
    }
    best = 0;
  };
  for_own_rows(job, [&](u32 row, u32 group) {
    if (group != current && best) flush();
    current = group;
    if (is_better(task, row + 1, best)) best = row + 1;
  });
  if (best) flush();
}

// Signed digits of 32 bits need no carries, and most are zero.
DEVICE void add_integer(u64 (&digits)[DIGITS], i128 value) {
#pragma unroll
  for (u32 i = 0; i < DIGITS; i++) {
    i64 digit = i32(value);
    digits[i] += digit;
    value = i128(u128(value) - u128(i128(digit))) >> 32;
  }
}

DEVICE void add_rows(const Reduce& job, const Task& task, u32 copy) {
  bool is_counted = task.reducer == Reducer::Count || task.validity;
  u32 current = 0, terms = 0;
  u64 digits[DIGITS] = {};
  auto flush = [&] {
    if (is_counted && terms) atomicAdd(cell(job, task, 0, current, copy), u64(terms));
    terms = 0;
#pragma unroll
    for (u32 i = 0; i < DIGITS; i++) {
      if (digits[i]) atomicAdd(cell(job, task, 1 + i, current, copy), digits[i]);
      digits[i] = 0;
    }
  };
  for_own_rows(job, [&](u32 row, u32 group) {
    if (!is_set(task.values.validity, row)) return;
    if (group != current) flush();
    current = group;
    terms++;
    if (task.reducer == Reducer::Sum) {
      add_integer(digits, number_at(task.values, row));
    } else if (task.reducer == Reducer::SumOfHighs) {
      add_integer(digits, number_at(task.values, row) >> 64);
    } else if (task.reducer == Reducer::MergeFloatSums) {
      add_sum(digits, task.windows[group].lowest_bin, slot_at<FloatSum>(task, row));
    } else if (task.windows) {
      add_term(digits, task.windows[group].lowest_bin, term_at(task, row));
    }
  });
  flush();
}

KERNEL(ROW_THREADS) accumulate(Reduce job) {
  Task task = own_task(job);
  u32 copy = (own_tile(job) * ROW_THREADS + threadIdx.x) & (job.copies - 1);
  picks_row(task) ? pick_rows(job, task, copy) : add_rows(job, task, copy);
}

KERNEL(ROW_THREADS) fold_copies(Reduce job) {
  Task task = own_task(job);
  u32 group = own_tile(job) * (ROW_THREADS / WARP) + warp_in_block();
  if (group >= job.groups) return;
  auto combine = [&](u64 left, u64 right) {
    return picks_row(task) ? is_better(task, left, right) ? left : right : left + right;
  };
  for (u32 index = 0; index < task.cell_count; index++) {
    u64 *copies = cell(job, task, index, group, 0), folded = 0;
    for (u32 copy = lane(); copy < job.copies; copy += WARP) folded = combine(folded, copies[copy]);
    folded = warp_reduce(folded, combine);
    if (lane() == 0) copies[0] = folded;
  }
}

// A thread for each group.
KERNEL(ROW_THREADS) write_results(Reduce job) {
  Task task = own_task(job);
  u32 group = own_tile(job) * ROW_THREADS + threadIdx.x;
  u64 first = group < job.groups ? *cell(job, task, 0, group, 0) : 0;
  if (task.validity) store_bit(task.validity, group, job.groups, first != 0);
  if (group >= job.groups) return;
  if (picks_row(task)) {
    reinterpret_cast<u32*>(task.results)[group] = first - 1;
  } else if (task.reducer == Reducer::Count) {
    reinterpret_cast<u64*>(task.results)[group] = first;
  } else if (task.windows) {
    FloatSum& sum = reinterpret_cast<FloatSum*>(task.results)[group];
    for (u32 i = 0; i < DIGITS; i++) sum.digits[i] = *cell(job, task, 1 + i, group, 0);
    sum.window = task.windows[group];
  } else {
    u128 sum = 0;
    for (u32 i = 0; i < DIGITS; i++) sum += u128(i64(*cell(job, task, 1 + i, group, 0))) << 32 * i;
    store_integer(task.results, task.width, group, sum);
  }
}
