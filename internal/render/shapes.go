package render

import (
	"fmt"
	"iter"
	"math"
	"strconv"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Radii in a dial that is 440 units wide.
const (
	innerRadius = 124
	outerRadius = 176
	movedRadius = 196
	labelRadius = 208
)

// stripWidth is the width of the magnified arcs, of which stripArcs are shown.
const (
	stripWidth = 1000
	stripArcs  = 80
)

// colour steps by the golden angle, so that neighbours differ however many there are.
func colour(member int) string {
	return fmt.Sprintf("oklch(%d%% 0.14 %.0f)", 52+6*(member%3), math.Mod(255+137.508*float64(member), 360))
}

// dial is a ring with each member's arcs gathered into one sector.
type dial struct {
	Sectors  []sector
	Labels   []label
	FontSize int
	// Headline and Caption stand in the middle.
	Headline, Caption string
}

type sector struct{ Path, Colour, Class, Title string }

type label struct {
	X, Y float64
	Text string
}

func newDial(members int, headline, caption string) dial {
	return dial{FontSize: min(max(800/max(members, 1), 8), 15), Headline: headline, Caption: caption}
}

func pointAt(turn, radius float64) (x, y float64) {
	sin, cos := math.Sincos(2 * math.Pi * turn)
	return math.Round(100*radius*sin) / 100, math.Round(-100*radius*cos) / 100
}

// add draws a sector in two halves, since one SVG arc cannot close a circle.
func (d *dial) add(start, share, radius float64, s sector) {
	if share <= 0 {
		return
	}
	at := func(part, radius float64) string { return fmt.Sprint(pointAt(start+part*share, radius)) }
	outward, inward := fmt.Sprintf(" A%v %[1]v 0 0 1 ", radius), fmt.Sprintf(" A%v %[1]v 0 0 0 ", innerRadius)
	s.Path = "M" + at(0, radius) + outward + at(0.5, radius) + outward + at(1, radius) +
		" L" + at(1, innerRadius) + inward + at(0.5, innerRadius) + inward + at(0, innerRadius) + "Z"
	d.Sectors = append(d.Sectors, s)
}

// number labels a member's sector with its row in the table, if there is room.
func (d *dial) number(start, share, radius float64, member int) {
	if share*2*math.Pi*radius >= 1.2*float64(d.FontSize) {
		x, y := pointAt(start+share/2, radius)
		d.Labels = append(d.Labels, label{x, y, strconv.Itoa(member + 1)})
	}
}

// window is a stretch of the keyspace that is short enough to show its real arcs.
type window struct{ Start, End float64 }

// windowFrom covers stripArcs arcs of a ring, a few of them before the given position.
func windowFrom(r *ring.Ring, position float64) window {
	length := min(stripArcs/float64(r.Points()), 1)
	start := min(max(position-length/8, 0), 1-length)
	return window{start, start + length}
}

func (w window) Length() float64 { return w.End - w.Start }

type block struct {
	X, Width      float64
	Colour, Title string
	// Number is empty if there is no room for it.
	Number string
}

// blocks draws the parts of arcs that lie in the window. An arc's member is a row of the table.
func (w window) blocks(arcs iter.Seq[ring.Arc], title func(row int) string) (blocks []block) {
	scale := func(length float64) float64 { return math.Round(100*stripWidth*length/w.Length()) / 100 }
	for arc := range arcs {
		if arc.Start >= w.End {
			break
		}
		start, end := max(arc.Start, w.Start), min(arc.End, w.End)
		if end <= start {
			continue
		}
		b := block{X: scale(start - w.Start), Width: scale(end - start), Colour: colour(arc.Member), Title: title(arc.Member)}
		if number := strconv.Itoa(arc.Member + 1); b.Width > float64(4+6*len(number)) {
			b.Number = number
		}
		blocks = append(blocks, b)
	}
	return blocks
}

func (b block) Middle() float64 { return b.X + b.Width/2 }

// barWidth scales a value to a bar of at most 100 units.
func barWidth(value, most float64) float64 {
	if most <= 0 {
		return 0
	}
	return math.Round(1000*value/most) / 10
}
