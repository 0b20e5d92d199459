// Threads that answer the GPU's requests in a mailbox. `layout.Mailbox` describes it, and `workers.py` starts them.
//
// A request is cut into tasks that any thread may claim, so a thread that the system has paused holds up only the task
// in its hands. Every output is summed by one thread in a fixed order, so the number of threads cannot change a bit.

#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "products.h"

// Constants that are not defined here are `layout.py`'s, and `build.py` passes them as -D flags.

#define ALONE __attribute__((aligned(128)))  // on a cache line of its own

enum { DOWN_STRIPS = 4 };                     // in one task, which makes it about as long as one strip of gate and up
static const double SPIN_SECONDS = 0.005;     // after the last work; then one thread naps and the others sleep
static const double LONGEST_NAP = 0.1;
static const double NAP_SHARE = 1.0 / 64;     // of the time without work, so that a nap adds little to any wait

typedef struct {
    Matrix gate_up, down;
    int64_t units;  // the size of one expert
} Layer;

typedef struct {
    _Atomic int32_t *header;
    int64_t *homes;
    float *shares;
    uint16_t *inputs, *outputs;
    _Atomic int64_t *pieces;
    char *staging;
    _Atomic float *cost;  // microseconds to compute one unit of an expert for one row
    const Layer *layers;
    uint64_t origin;      // the address that offsets count from
    int32_t most_rows, choices, hidden, width, threads;
} Setup;

// One expert of a request, with the pairs that chose it.
typedef struct {
    int64_t offset;
    int first, count;  // in `Workers.pairs`
    atomic_int strips_left ALONE;
    atomic_int ready;  // its hidden rows are complete
} Job;

typedef struct {
    Setup setup;
    pthread_t *threads;
    atomic_int started;
    pthread_mutex_t lock;
    pthread_cond_t woken;

    // The request in hand. One thread writes these, and then `cursor`.
    const Layer *layer;
    int32_t number;
    int jobs_count;
    double began, work;
    Job *jobs;
    int *pairs;
    Row *input_rows;    // by row
    Row *pair_inputs;   // these three are in the order of `pairs`
    Row *hidden_rows;
    uint16_t *hidden;
    char *row_memory;

    _Atomic uint64_t cursor ALONE;  // the number of tasks in the high half, and the next one in the low half
    atomic_int tasks_left ALONE;
    atomic_int opening ALONE;       // set from the moment that a thread takes a request until it is answered
    atomic_int copying[CHANNELS] ALONE;
    _Atomic double last_work ALONE;
    atomic_int asleep, stopping;
} Workers;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// One turn of a busy wait. Now and then it lets another thread have the core.
static void relax(unsigned turn) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (turn % 1024 == 1023) sched_yield();
}

// Says that requests are about to come. The workers would notice by themselves, only later.
void workers_wake(Workers *w) {
    w->last_work = now();
    if (!w->asleep) return;
    pthread_mutex_lock(&w->lock);
    pthread_cond_broadcast(&w->woken);
    pthread_mutex_unlock(&w->lock);
}

static int gate_tasks(const Layer *layer) { return layer->gate_up.outputs / STRIP; }

static int down_tasks(const Layer *layer) { return (layer->down.outputs / STRIP + DOWN_STRIPS - 1) / DOWN_STRIPS; }

static void answer(Workers *w) {
    // One slow request must not rule the CPU out, so it counts as twice the usual time at most.
    float known = *w->setup.cost;
    if (known > 0 && w->work > 0) {
        float measured = 1e6 * (now() - w->began) / w->work;
        *w->setup.cost = COST_MEMORY * known + (1 - COST_MEMORY) * fminf(measured, 2 * known);
    }
    w->setup.header[ANSWERED] = w->number;
    w->opening = 0;
}

// Groups the request's pairs by expert, rounds its rows, and offers its tasks.
static void open_request(Workers *w) {
    const Setup *setup = &w->setup;
    int rows = setup->header[ROWS];
    int pairs = rows * setup->choices;
    int64_t homes[pairs];
    char rounded[rows];
    memcpy(homes, setup->homes, sizeof homes);
    memset(rounded, 0, sizeof rounded);
    w->layer = setup->layers + setup->header[LAYER];
    w->began = now();
    w->work = 0;
    w->jobs_count = 0;
    for (int leader = 0, listed = 0; leader < pairs; leader++) {
        int64_t home = homes[leader];
        if (!home) continue;
        Job *job = w->jobs + w->jobs_count++;
        job->offset = home * OFFSET_UNIT;
        job->first = listed;
        for (int pair = leader; pair < pairs; pair++) {
            if (homes[pair] != home) continue;
            int row = pair % rows;
            if (!rounded[row]) round_row(&w->layer->gate_up, setup->inputs + row * setup->hidden, w->input_rows[row]);
            rounded[row] = 1;
            homes[pair] = 0;
            w->pair_inputs[listed] = w->input_rows[row];
            w->pairs[listed++] = pair;
        }
        job->count = listed - job->first;
        job->strips_left = gate_tasks(w->layer);
        job->ready = 0;
        w->work += w->layer->units * (1 + EXTRA_ROW * (job->count - 1));
    }
    uint64_t tasks = w->jobs_count * (gate_tasks(w->layer) + down_tasks(w->layer));
    w->tasks_left = tasks;
    w->cursor = tasks << 32;
    if (!tasks) answer(w);
}

static void prefetch_task(const Matrix *m, int64_t offset, int first, int end) {
    const char *data = strip_data(m, offset, first);
    prefetch(data, data + PREFETCH_BYTES);
    prefetch(strip_scales(m, offset, first), strip_scales(m, offset, end));
}

// Each strip holds eight gate rows, their eight up rows, and the same again.
static void run_gate(Workers *w, Job *job, int strip) {
    const Matrix *m = &w->layer->gate_up;
    float totals[job->count][STRIP];
    prefetch_task(m, job->offset, strip, strip + 1);
    const char *end = strip_data(m, job->offset, strip + 1);
    multiply(m, job->offset, strip, end, w->pair_inputs + job->first, job->count, totals);
    for (int row = 0; row < job->count; row++) {
        uint16_t *hidden = w->hidden + (job->first + row) * w->setup.width + strip * STRIP / 2;
        for (int at = 0; at < STRIP / 2; at++) {
            const float *gate = totals[row] + at / 8 * 16 + at % 8;
            hidden[at] = to_bfloat16(swiglu(gate[0], gate[8]));
        }
    }
    if (--job->strips_left) return;
    for (int at = job->first; at < job->first + job->count; at++)
        round_row(&w->layer->down, w->hidden + at * w->setup.width, w->hidden_rows[at]);
    job->ready = 1;
}

static void run_down(Workers *w, Job *job, int first) {
    const Matrix *m = &w->layer->down;
    int last = first + DOWN_STRIPS < m->outputs / STRIP ? first + DOWN_STRIPS : m->outputs / STRIP;
    const char *end = strip_data(m, job->offset, last);
    float totals[job->count][STRIP];
    prefetch_task(m, job->offset, first, last);
    if (!job->ready) prefetch(strip_data(m, job->offset, first), end);
    for (unsigned turn = 0; !job->ready; turn++) relax(turn);
    for (int strip = first; strip < last; strip++) {
        multiply(m, job->offset, strip, end, w->hidden_rows + job->first, job->count, totals);
        for (int row = 0; row < job->count; row++) {
            int pair = w->pairs[job->first + row];
            float share = w->setup.shares[pair];
            uint16_t *out = w->setup.outputs + pair * w->setup.hidden + strip * STRIP;
            for (int at = 0; at < STRIP; at++) out[at] = to_bfloat16(totals[row][at] * share);
        }
    }
}

static int is_offered(uint64_t cursor) { return (uint32_t)cursor < cursor >> 32; }

// Every job's gate tasks come before any down task, so whatever a down task waits for is already in someone's hands.
static int run_task(Workers *w) {
    if (!is_offered(w->cursor)) return 0;
    uint64_t cursor = w->cursor++;
    if (!is_offered(cursor)) return 0;
    int task = (uint32_t)cursor;
    int gates = gate_tasks(w->layer);
    int downs = down_tasks(w->layer);
    if (task < w->jobs_count * gates) {
        run_gate(w, w->jobs + task / gates, task % gates);
    } else {
        task -= w->jobs_count * gates;
        run_down(w, w->jobs + task / downs, task % downs * DOWN_STRIPS);
    }
    if (!--w->tasks_left) answer(w);
    return 1;
}

static int take_request(Workers *w) {
    _Atomic int32_t *header = w->setup.header;
    if (w->opening || header[ASKED] == header[ANSWERED] || atomic_exchange(&w->opening, 1)) return 0;
    w->number = header[ASKED];
    if (w->number == header[ANSWERED]) return w->opening = 0;
    workers_wake(w);
    open_request(w);
    return 1;
}

// Copies one piece of memory that is not pinned to where the GPU can read it. Threads start at different channels.
static int stage_piece(Workers *w, int thread) {
    const Setup *setup = &w->setup;
    for (int step = 0; step < CHANNELS; step++) {
        int channel = (thread + step) % CHANNELS;
        if (!setup->pieces[channel] || w->copying[channel] || atomic_exchange(&w->copying[channel], 1)) continue;
        int64_t piece = setup->pieces[channel];
        if (piece) {
            workers_wake(w);
            const char *source = (const char *)(setup->origin + (piece >> PIECE_SHIFT) * OFFSET_UNIT);
            memcpy(setup->staging + channel * PIECE_BYTES, source, (piece & ((1 << PIECE_SHIFT) - 1)) * OFFSET_UNIT);
            setup->pieces[channel] = 0;
        }
        w->copying[channel] = 0;
        return 1;
    }
    return 0;
}

// The first thread keeps looking, ever less often, and wakes the others when it finds work. Gives whether it slept.
static int rest(Workers *w, int thread) {
    if (now() - w->last_work < SPIN_SECONDS) return 0;
    pthread_mutex_lock(&w->lock);
    w->asleep++;
    double idle = now() - w->last_work;
    if (idle >= SPIN_SECONDS && !w->stopping) {
        double until = now() + fmin(idle * NAP_SHARE, LONGEST_NAP);
        struct timespec deadline = {(time_t)until, (long)(1e9 * (until - floor(until)))};
        if (thread == 0) pthread_cond_timedwait(&w->woken, &w->lock, &deadline);
        else pthread_cond_wait(&w->woken, &w->lock);
    }
    w->asleep--;
    pthread_mutex_unlock(&w->lock);
    return 1;
}

static void *work(void *argument) {
    Workers *w = argument;
    int thread = w->started++;
    fesetenv(FE_DFL_ENV);  // the thread that started this one may have been flushing small numbers to zero
    for (unsigned turn = 0; !w->stopping;) {
        if (take_request(w) || stage_piece(w, thread) || run_task(w)) turn = 0;
        else if (turn % 64 != 0 || !rest(w, thread)) relax(turn++);
    }
    return NULL;
}

static size_t row_bytes(int inputs) { return 2 * inputs + 2 * 4 * (inputs / 16); }

static Row take_row(char **memory, int inputs) {
    char *start = *memory;
    *memory += row_bytes(inputs);
    return (Row){(int16_t *)start, (int32_t *)(start + 2 * inputs), (float *)(start + 2 * inputs + 4 * (inputs / 16))};
}

// Ends the threads and frees everything.
void workers_stop(Workers *w) {
    pthread_mutex_lock(&w->lock);
    w->stopping = 1;
    pthread_cond_broadcast(&w->woken);
    pthread_mutex_unlock(&w->lock);
    for (int thread = 0; thread < w->setup.threads; thread++) pthread_join(w->threads[thread], NULL);
    void *owned[] = {
        w->threads, w->jobs, w->pairs, w->input_rows, w->pair_inputs, w->hidden_rows, w->hidden, w->row_memory, w,
    };
    for (size_t at = 0; at < sizeof owned / sizeof *owned; at++) free(owned[at]);
}

static int allocate(Workers *w) {
    const Setup *setup = &w->setup;
    size_t pairs = setup->most_rows * setup->choices;
    w->threads = calloc(setup->threads, sizeof *w->threads);
    w->jobs = aligned_alloc(_Alignof(Job), pairs * sizeof *w->jobs);
    w->pairs = calloc(pairs, sizeof *w->pairs);
    w->input_rows = calloc(setup->most_rows, sizeof(Row));
    w->pair_inputs = calloc(pairs, sizeof(Row));
    w->hidden_rows = calloc(pairs, sizeof(Row));
    w->hidden = calloc(pairs * setup->width, sizeof *w->hidden);
    w->row_memory = malloc(setup->most_rows * row_bytes(setup->hidden) + pairs * row_bytes(setup->width));
    int lists = w->threads && w->jobs && w->pairs && w->input_rows && w->pair_inputs && w->hidden_rows;
    if (!lists || !w->hidden || !w->row_memory) return 0;
    char *memory = w->row_memory;
    for (int row = 0; row < setup->most_rows; row++) w->input_rows[row] = take_row(&memory, setup->hidden);
    for (size_t pair = 0; pair < pairs; pair++) w->hidden_rows[pair] = take_row(&memory, setup->width);
    return 1;
}

// Gives NULL if the system refuses the memory or a thread.
Workers *workers_start(const Setup *setup) {
    Workers *w = aligned_alloc(_Alignof(Workers), sizeof *w);
    if (!w) return NULL;
    memset(w, 0, sizeof *w);
    w->setup = *setup;
    w->last_work = now();
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&w->woken, &clock);
    pthread_mutex_init(&w->lock, NULL);

    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    int running = 0;
    if (allocate(w))
        for (; running < setup->threads && !pthread_create(w->threads + running, NULL, work, w); running++)
            pthread_setname_np(w->threads[running], "laguna-experts");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (running == setup->threads) return w;
    w->setup.threads = running;
    workers_stop(w);
    return NULL;
}
