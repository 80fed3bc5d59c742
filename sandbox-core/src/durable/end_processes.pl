# Kills this user's processes, and says in one frame how many are left.
use strict;
use warnings;

# Set by a line that the caller puts in front.
our $spares_oldest;

sub slurp {
    open my $file, '<', shift or return '';
    local $/;
    return <$file> // '';
}

sub victims {
    my (%parent, %born);
    opendir my $proc, '/proc' or die "cannot list processes: $!";
    for my $pid (grep {/^\d+\z/} readdir $proc) {
        my @stat = split ' ', slurp("/proc/$pid/stat") =~ s/.*\) //sr;
        next if !@stat || $stat[0] eq 'Z' && $stat[17] <= 1;
        $parent{$pid} = $stat[1];
        $born{$pid} = $stat[19] if $pid != 1 && slurp("/proc/$pid/status") =~ /^Uid:\s+$<\s/m;
    }
    my $line_of = sub {
        my @line = shift;
        push @line, $parent{ $line[-1] } while $parent{ $line[-1] } && @line < 4096;
        return @line;
    };
    # A container ends with its entry point. One of our own processes is never that.
    my ($entry) = sort { $born{$a} <=> $born{$b} || $a <=> $b } keys %born;
    my $is_ours = slurp("/proc/$entry/cmdline") =~ /sandlease/ || slurp("/proc/$entry/environ") =~ /SANDLEASE_RELAY=/;
    my %is_above_us = map { $_ => 1 } $line_of->($$);
    $entry = -1 if !$spares_oldest || $is_ours || $is_above_us{$entry};
    return grep { my $pid = $_; !$is_above_us{$pid} && !grep { $_ == $entry } $line_of->($pid) } keys %born;
}

my @left = victims();
for (1 .. 500) {
    last if !@left;
    kill 'KILL', @left;
    select undef, undef, undef, 0.02;
    @left = victims();
}
syswrite STDOUT, pack 'a N N/a*', 'A', 0, scalar @left;
