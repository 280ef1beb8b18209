#include "tools/replay/curve.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/text.h"
#include "base/util.h"

enum {
    BAR_COLUMNS = 40,
    // Of the picture.
    LEFT = 70,
    TOP = 50,
    WIDTH = 640,
    HEIGHT = 320,
    GRID_LINES = 5,
};

const char *const policy_names[POLICIES] = {"default", "lru", "optimal"};

// A round number at or above every rate.
static double top_rate(const struct curve *curve)
{
    double highest = 0;
    for (size_t i = 0; i < curve->count; i++) {
        highest = MAX(highest, curve->points[i].rates[POLICY_OPTIMAL]);
    }
    return MAX(ceil(highest * 10), 1) / 10;
}

static struct size_text size_of(const struct curve *curve, const struct point *point)
{
    return format_size(point->capacity * curve->block_tokens * curve->token_bytes);
}

static size_t column_of(const struct curve *curve, double rate)
{
    return MIN((size_t)lround(rate / top_rate(curve) * BAR_COLUMNS), BAR_COLUMNS);
}

void curve_print(const struct curve *curve, FILE *out)
{
    fprintf(out, "%10s %11s %8s %8s %8s  # default, | lru, . optimal\n", "blocks",
            curve->token_bytes ? "size" : "tokens", "default", "lru", "optimal");
    for (const struct point *point = curve->points; point < curve->points + curve->count; point++) {
        char bar[BAR_COLUMNS + 2] = "";
        memset(bar, '.', column_of(curve, point->rates[POLICY_OPTIMAL]) + 1);
        memset(bar, '#', column_of(curve, point->rates[POLICY_DEFAULT]) + 1);
        bar[column_of(curve, point->rates[POLICY_LRU])] = '|';
        fprintf(out, "%10" PRIu64, point->capacity);
        if (curve->token_bytes) {
            fprintf(out, " %11s", size_of(curve, point).text);
        } else {
            fprintf(out, " %11" PRIu64, point->capacity * curve->block_tokens);
        }
        fprintf(out, " %7.2f%% %7.2f%% %7.2f%%  %s\n", 100 * point->rates[POLICY_DEFAULT],
                100 * point->rates[POLICY_LRU], 100 * point->rates[POLICY_OPTIMAL], bar);
    }
}

static double x_of(const struct curve *curve, size_t index)
{
    return LEFT + (double)(WIDTH * index) / (double)MAX(curve->count - 1, 1);
}

static double y_of(const struct curve *curve, double rate)
{
    return TOP + HEIGHT * (1 - rate / top_rate(curve));
}

static void print_axes(const struct curve *curve, FILE *out)
{
    for (int line = 0; line <= GRID_LINES; line++) {
        double rate = top_rate(curve) * line / GRID_LINES;
        fprintf(out, "<path d='M%d %.1fh%d' stroke='#ddd'/>\n", LEFT, y_of(curve, rate), WIDTH);
        fprintf(out, "<text x='%d' y='%.1f' text-anchor='end'>%.0f%%</text>\n", LEFT - 8,
                y_of(curve, rate) + 4, 100 * rate);
    }
    for (size_t i = 0; i < curve->count; i += divide_up(curve->count, 12)) {
        fprintf(out, "<text x='%.1f' y='%d'>", x_of(curve, i), TOP + HEIGHT + 20);
        if (curve->token_bytes) {
            fprintf(out, "%s</text>\n", size_of(curve, &curve->points[i]).text);
        } else {
            fprintf(out, "%" PRIu64 "</text>\n", curve->points[i].capacity);
        }
    }
    fprintf(out, "<text x='%d' y='%d'>token hit rate by capacity%s</text>\n", LEFT + WIDTH / 2,
            TOP + HEIGHT + 44, curve->token_bytes ? "" : " in blocks");
}

void curve_print_svg(const struct curve *curve, FILE *out)
{
    static const char *const colours[POLICIES] = {"#0b6bcb", "#c2410c", "#666"};
    fprintf(
        out,
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 %d %d' font-family='sans-serif' "
        "font-size='12' text-anchor='middle'>\n<rect width='100%%' height='100%%' fill='#fff'/>\n",
        WIDTH + 2 * LEFT, TOP + HEIGHT + 60);
    print_axes(curve, out);
    for (int policy = 0; policy < POLICIES; policy++) {
        fprintf(out, "<text x='%d' y='%d' fill='%s'>%s</text>\n", LEFT + 30 + 80 * policy, TOP - 20,
                colours[policy], policy_names[policy]);
        fprintf(out, "<polyline fill='none' stroke-width='2' stroke='%s' points='",
                colours[policy]);
        for (size_t i = 0; i < curve->count; i++) {
            fprintf(out, " %.1f,%.1f", x_of(curve, i), y_of(curve, curve->points[i].rates[policy]));
        }
        fprintf(out, "'/>\n");
    }
    fprintf(out, "</svg>\n");
}
