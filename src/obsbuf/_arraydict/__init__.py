"""Dict arrays over private or shared memory."""
