# Process 1. It reaps orphans, and has no handlers, so that no process inside can signal it.
# It ends the container once that has written more than its limit, or than the disk has left. The
# exit code says which: 160 for the limit, or else 160 and the binary logarithm of what was left.
use List::Util qw(min sum0);
$SIG{CHLD} = "IGNORE";
$ENV{PATH} = "/usr/bin:/bin:$ENV{PATH}";
my $limit = shift;
my ($free, $at_most);
while (1) {
    my ($blocks, $size) = split " ", `stat -f -c "%a %S" / 2> /dev/null`;
    next unless $size;
    $at_most += $free - $blocks * $size if $free && $free > $blocks * $size;
    $free = $blocks * $size;
    my $allowed = min $limit, $free;
    # Measuring is slow, so it waits until the disk has lost enough. Hard links count once.
    next unless $at_most && $at_most > $allowed;
    my $own = "-path /proc -prune -o -path /sys -prune -o -uid $< -newerct \@$^T";
    $at_most = 512 * sum0 values %{{split " ", `find / $own -printf "%D:%i %b\n" 2> /dev/null`}};
    exit 160 + ($allowed == $limit ? 0 : int log($free + 2) / log 2) if $at_most > $allowed;
} continue {
    select undef, undef, undef, 0.2;
}
